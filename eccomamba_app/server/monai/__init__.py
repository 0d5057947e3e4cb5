"""MONAI Label's app and tasks, and all that is particular to its Slicer extension."""
