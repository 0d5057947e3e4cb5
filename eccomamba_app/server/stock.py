"""For `monailabel start_server --uvicorn_app eccomamba_app.server.stock:app`, which cannot start without."""

from eccomamba_app.server.monai.app import launchers_app

app = launchers_app()
