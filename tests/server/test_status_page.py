from eccomamba_app.labelling.trainer import Run
from eccomamba_app.server import users
from tests.server import scans
from tests.server.harness import Script, wait_for
from tests.server.helpers import add_version

NAME = "<script>document.title='x'</script> & co"


def test_the_status_page_in_a_browser(start, studies, tmp_path, browser):
    path, server = users.add("ana"), start(login=True)
    script = Script(server.url + path).upload(scans.heart(tmp_path / "a.nii.gz"), NAME)
    masks = script.infer("cardiac", NAME)
    first = script.submit(NAME, masks)
    del masks["myocardium"]
    script.submit(NAME, masks)
    scans.abdomen(studies / "waiting.nii.gz")
    queue = server.service.queue
    queue.assess(queue.due()[0])
    add_version("cardiac", "Not promoted: the myocardium fell.")
    server.service.trainer.runs.append(
        run := Run(model="cardiac", user="ana", minutes=1, curve=[(1, 0.9), (5, 0.6)])
    )

    def text(section):
        return browser.execute_script("return document.getElementById(arguments[0]).innerText", section)

    browser.get(script.url)
    assert browser.title == "EccoMamba"
    assert "1 of 2 cases" in text("summary")
    assert next(queue.order()).reason in text("queue")
    assert all(part in text("labels") for part in (NAME, "ana", "absent: myocardium"))
    assert "the myocardium fell" in text("models")
    assert first["began_from"] in text("rounds")
    wait_for(
        lambda: browser.execute_script("return [...document.images].filter(i => i.naturalWidth).length") == 2
    )

    browser.find_element("css selector", "button[data-version='1']").click()
    wait_for(lambda: "label version 1" in text("labels"))
    assert "myocardium" in script.stored(NAME)
    run.curve = [*run.curve, (9, 0.25)]
    wait_for(lambda: "0.250 at step 9" in text("training"))
    assert browser.execute_script("return document.querySelector('polyline').points.length") == 3
    assert browser.get_log("browser") == []
