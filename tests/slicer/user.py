"""A user at the MONAI Label extension: each method is something that they do in its window.

It runs in Slicer's Python, with the extension's folder as its argument, and takes calls from `rig.Slicer`.
Masks are indexed [i, j, k], as Slicer has loaded the volume.
"""

import json
import os
import pickle
import sys
import traceback
from pathlib import Path

import application
import numpy as np
import slicer
import vtk
from application import scene, segmentations

application.install()
sys.path.insert(0, sys.argv[1])
import MONAILabel  # noqa: E402


class UpstreamMain(MONAILabel.MONAILabelWidget):
    """What the branch that Slicer's Extensions Manager builds does otherwise than release 0.8.5."""

    def setup(self):
        super().setup()
        save, upload = self.logic.save_label, self.logic.upload_image

        def save_with_model(image, label, params):
            return save(image, label, params | {"model": self.ui.segmentationModelSelector.currentText})

        def upload_with_dicom(path, name):
            upload(path, name)
            if application.settings.get("MONAILabel/includeDicomFiles"):
                (first := Path(self.tmpdir, "IMG0001.dcm")).write_bytes(bytes(128) + b"DICM")
                upload(str(first), first.stem)

        self.logic.save_label, self.logic.upload_image = save_with_model, upload_with_dicom

    def onClickSegmentation(self):
        if not self.current_sample.get("session") or self.onUploadImage(init_sample=False):
            super().onClickSegmentation()


class User:
    widget = None

    def start(self, url, main=False, **settings):
        """As after a fresh install, with the address typed in and the refresh button pressed."""
        if self.widget:
            self.close_scene()
            self.widget.cleanup()
        scene.Clear(1)
        application.settings.clear()
        application.settings |= {
            f"MONAILabel/{k}": v for k, v in (application.FRESH_SETTINGS | settings).items()
        }
        self.widget = (UpstreamMain if main else MONAILabel.MONAILabelWidget)()
        self.widget.setup()
        self.ui = self.widget.ui
        self.connect(url)

    def connect(self, url):
        self.ui.serverComboBox.typed = url
        self.ui.fetchServerInfoButton.click()

    def execute(self, code):
        """In the Python console."""
        exec(code, {})

    # Scans

    def next_sample(self, strategy="uncertainty", **options):
        for key, value in options.items():
            self._set_option("activelearning", strategy, key, value)
        _choose(self.ui.strategyBox, strategy)
        self.ui.nextSampleButton.click()
        return self.widget.current_sample

    def add_data(self, path, name):
        self.close_scene()
        application.load_volume(path, name)

    def close_scene(self):
        scene.Clear(0)

    def rename_volume(self, name):
        self.widget._volumeNode.SetName(name)

    def upload(self):
        self.ui.uploadImageButton.click()

    def voxels(self):
        return slicer.util.arrayFromVolume(self.widget._volumeNode).T.copy()

    # The segment editor

    def segment_names(self):
        return [self._segments.GetSegment(each).GetName() for each in self._segments.GetSegmentIDs()]

    def filled(self):
        """Each segment that has voxels, whatever lies over it."""
        found = {}
        for id, name in zip(self._segments.GetSegmentIDs(), self.segment_names(), strict=True):
            node, only = scene.AddNewNodeByClass("vtkMRMLLabelMapVolumeNode"), vtk.vtkStringArray()
            only.InsertNextValue(id)
            segmentations.ExportSegmentsToLabelmapNode(
                self.widget._segmentNode, only, node, self.widget._volumeNode
            )
            mask = slicer.util.arrayFromVolume(node).T > 0
            scene.RemoveNode(node)
            if mask.any() and "scribbles" not in name:
                found[name] = mask | found.get(name, False)
        return found

    def paint(self, name, mask, erase=False):
        node = scene.AddNewNodeByClass("vtkMRMLLabelMapVolumeNode")
        node.CopyOrientation(self.widget._volumeNode)
        slicer.util.updateVolumeFromArray(node, np.ascontiguousarray(mask.T, np.uint8))
        labelmap = segmentations.CreateOrientedImageDataFromVolumeNode(node)
        scene.RemoveNode(node)
        editor = self.ui.embeddedSegmentEditorWidget
        editor.setCurrentSegmentID(self._id(name))
        modes = editor.logic.ModificationModeAdd, editor.logic.ModificationModeRemove
        editor.modifySelectedSegmentByLabelmap(labelmap, modes[erase])

    def add_segment(self, name):
        self.rename_segment(self._segments.GetSegment(self._segments.AddEmptySegment()).GetName(), name)

    def rename_segment(self, name, new):
        self._segments.GetSegment(self._id(name)).SetName(new)
        self.widget.enter()

    def delete_segment(self, name):
        self._segments.RemoveSegment(self._id(name))
        self.widget.enter()

    def move_segment(self, name, place):
        self._segments.SetSegmentIndex(self._id(name), place)

    # The extension's panels

    def run(self, model):
        _choose(self.ui.segmentationModelSelector, model)
        self.ui.segmentationButton.click()

    def click(self, model, label, point=None, outside=False, freeze=False, roi=None):
        """Without a point, it is the Update button."""
        _choose(self.ui.deepgrowModelSelector, model)
        _choose(self.ui.labelComboBox, label)
        self.ui.freezeUpdateCheckBox.checked = freeze
        self._place(self.widget._sam2ROINode, roi)
        if point is None:
            return self.ui.dgUpdateButton.click()
        points = self.widget.dgNegativePointListNode if outside else self.widget.dgPositivePointListNode
        display = points.GetDisplayNode()
        display.SetActiveComponent(display.ComponentControlPoint, points.GetNumberOfControlPoints())
        points.AddControlPoint(self._position(point))

    def delete_point(self, label, outside=False):
        _choose(self.ui.labelComboBox, label)
        points = self.widget.dgNegativePointListNode if outside else self.widget.dgPositivePointListNode
        points.RemoveNthControlPoint(points.GetNumberOfControlPoints() - 1)

    def scribble(self, model, label, inside=None, outside=None, roi=None):
        _choose(self.ui.scribblesMethodSelector, model)
        _choose(self.ui.scribLabelComboBox, label)
        for layer, strokes in (("foreground_scribbles", inside), ("background_scribbles", outside)):
            if strokes is not None:
                self.ui.paintScribblesButton.checked = True
                self.ui.paintScribblesButton.click()
                self.paint(layer, strokes)
        self._place(self.widget._scribblesROINode, roi)
        self.ui.updateScribblesButton.click()

    def import_label(self, path):
        self.ui.labelPathLineEdit.currentPath = str(path)
        self.ui.importLabelButton.click()

    def submit(self):
        """What the dialog shows under Details."""
        self.ui.saveLabelButton.click()
        return next((json.loads(details) for kind, _, details in application.dialogs if kind == "info"), None)

    def train(self, model, minutes):
        self._set_option("train", model, "minutes", minutes)
        _choose(self.ui.trainerBox, model)
        self.ui.trainingButton.click()

    def training_bar(self):
        """After the extension's timer has fired."""
        self.widget.monitorTraining()
        return self.ui.trainingProgressBar.value, self.ui.trainingProgressBar.toolTip

    @property
    def _segments(self):
        return self.widget._segmentNode.GetSegmentation()

    def _id(self, name):
        return self._segments.GetSegmentIdBySegmentName(name)

    def _position(self, point):
        self.widget._volumeNode.GetIJKToRASMatrix(matrix := vtk.vtkMatrix4x4())
        return matrix.MultiplyDoublePoint([*map(float, point), 1])[:3]

    def _place(self, node, corners):
        node.RemoveAllControlPoints()
        if corners:
            first, second = (np.array(self._position(corner)) for corner in corners)
            node.SetCenter((first + second) / 2)
            node.SetSize(np.abs(second - first))

    def _set_option(self, section, name, key, value):
        _choose(self.ui.optionsSection, section)
        _choose(self.ui.optionsName, name)
        table = self.ui.configTable
        [row] = [row for row in range(table.rowCount) if table.item(row, 0).text() == key]
        if cell := table.item(row, 1):
            cell.content = str(value)
        else:
            _choose(table.cellWidget(row, 1), value)


def _choose(box, text):
    assert text in box.items, f"{text} is not among {box.items}"
    box.currentText = text


def main():
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # the extension prints
    user = User()
    while sys.stdin.buffer.peek():
        method, arguments, options = pickle.load(sys.stdin.buffer)
        application.dialogs.clear()
        try:
            result, crash = getattr(user, method)(*arguments, **options), None
        except Exception:
            result, crash = None, traceback.format_exc()
        pickle.dump((result, crash, application.dialogs), answers)
        answers.flush()
    application.temporary.cleanup()
    os._exit(0)  # VTK would list every object that is still alive


main()
