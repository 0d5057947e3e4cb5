"""What Slicer's application gives a module, on `slicer-core`. It runs in a Python of its own.

The scene, volumes, markups, segmentations and the segment editor's logic are Slicer's. The window is not.
"""

import hashlib
import sys
import tempfile
import urllib.request
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import Mock
from xml.etree import ElementTree

import SimpleITK as sitk
import slicer
import slicer_core
from qt_stand_ins import Cell, CheckBox, ComboBox, Table, Widget

# What the extension's settings panel writes on a fresh install.
FRESH_SETTINGS = {
    "fileExtension": ".nii.gz",
    "clientId": "user-xyz",
    "autoRunSegmentationOnNextSample": False,
    "autoFetchNextSample": False,
    "autoUpdateModelV2": False,
    "allowOverlappingSegments": False,
    "originalLabel": True,
}
LABEL_MAP, SINGLE_FILE, AUTO_WINDOW = 1, 4, 8  # options of AddArchetypeVolume

settings, dialogs = {}, []
temporary = tempfile.TemporaryDirectory()
scene = slicer.mrmlScene = slicer.vtkMRMLScene()
application = slicer.vtkSlicerApplicationLogic()
application.SetMRMLScene(scene)


def _started(logic, name=None):
    logic.SetMRMLApplicationLogic(application)
    if name:
        application.SetModuleLogic(name, logic)
    logic.SetMRMLScene(scene)
    return logic


colors = _started(slicer.vtkMRMLColorLogic(), "Colors")
volumes = _started(slicer.vtkSlicerVolumesLogic(), "Volumes")
markups = _started(slicer.vtkSlicerMarkupsLogic(), "Markups")
segmentations = _started(slicer.vtkSlicerSegmentationsModuleLogic(), "Segmentations")


class SegmentEditor(Widget):
    """It stands for the editor's widget and for each of its effects."""

    def __init__(self):
        super().__init__()
        self.logic = _started(slicer.vtkSlicerSegmentEditorLogic())
        self.setMRMLSegmentEditorNode = self.logic.SetSegmentEditorNode
        self.setSourceVolumeNode = self.logic.SetSourceVolumeNode
        self.setCurrentSegmentID = self.logic.SetCurrentSegmentID

    def setSegmentationNode(self, node):
        self.logic.SetSegmentationNode(node)
        node.CreateDefaultDisplayNodes()

    def effectByName(self, name):
        return self

    def selectedSegmentLabelmap(self):
        self.logic.UpdateSelectedSegmentLabelmap()
        return self.logic.GetSelectedSegmentLabelmap()

    def modifySelectedSegmentByLabelmap(self, labelmap, mode):
        node, segment = self.logic.GetSegmentationNode(), self.logic.GetCurrentSegmentID()
        self.logic.ModifySegmentByLabelmap(node, segment, labelmap, mode, True, False)


def new_folder(key=""):
    return tempfile.mkdtemp(dir=temporary.name)


def load_volume(path, name=None, options=SINGLE_FILE | AUTO_WINDOW):
    return volumes.AddArchetypeVolume(str(path), name or Path(path).name.partition(".")[0], options)


def save_node(node, path):
    storage = scene.AddNode(node.CreateDefaultStorageNode())
    storage.UnRegister(None)
    storage.SetFileName(str(path))
    storage.WriteData(node)
    scene.RemoveNode(storage)


def _push_volume(image, target, className):
    sitk.WriteImage(image, path := Path(new_folder(), "pushed.nrrd"))
    return load_volume(path, options=LABEL_MAP | SINGLE_FILE)


def _download(nodeNames, fileNames, uris, checksums):
    path = Path(new_folder(), fileNames)
    urllib.request.urlretrieve(uris, path)
    if checksums != f"SHA256:{hashlib.sha256(path.read_bytes()).hexdigest()}":
        raise ValueError("Checksum verification failed")
    return [load_volume(path, nodeNames)]


def _load_form(path):
    kinds = {
        "QComboBox": ComboBox,
        "ctkComboBox": ComboBox,
        "QCheckBox": CheckBox,
        "QTableWidget": Table,
        "qMRMLSegmentEditorWidget": SegmentEditor,
    }
    form = Widget()
    form.parts = SimpleNamespace()
    for element in ElementTree.parse(path).iter("widget"):
        widget = kinds.get(element.get("class"), Widget)()
        widget.checked = element.findtext("property[@name='checked']/bool") == "true"
        setattr(form.parts, element.get("name"), widget)
    return form


class ModuleWidget:
    def __init__(self, parent):
        self.parent, self.layout = SimpleNamespace(isEntered=True), Mock()

    def setup(self):
        pass

    def resourcePath(self, name):
        return str(Path(sys.modules["MONAILabel"].__file__).parent / "Resources" / name)


class ModuleLogic:
    def getParameterNode(self):
        node = slicer.vtkMRMLScriptedModuleNode()
        node.SetSingletonTag("MONAILabel")
        return scene.GetSingletonNode(node) or scene.AddNode(node)


def _module(name, **contents):
    sys.modules[name] = ModuleType(name)
    vars(sys.modules[name]).update(contents)


def _dialog(kind):
    return lambda text, detailedText="", **_: dialogs.append((kind, text, detailedText))


def install():
    """Put it all where the extension imports it from."""
    qt = sys.modules["qt"] = Mock(
        QDialog=object, QComboBox=ComboBox, QCheckBox=CheckBox, QTableWidgetItem=Cell
    )
    qt.Qt.ItemIsEditable = 2
    qt.QSettings = lambda: SimpleNamespace(value=settings.get, setValue=settings.__setitem__)
    sys.modules["vtkSegmentationCore"] = slicer_core.vtkSegmentationCore
    _module("ctk", ctkSettingsPanel=object)
    _module("DICOMScalarVolumePlugin")
    _module("sitkUtils", PushVolumeToSlicer=_push_volume)
    _module("SampleData", SampleDataLogic=lambda: SimpleNamespace(downloadFromURL=_download))
    _module("slicer.i18n", tr=str, translate=lambda context, text: text)
    _module(
        "slicer.ScriptedLoadableModule",
        ScriptedLoadableModule=object,
        ScriptedLoadableModuleTest=object,
        ScriptedLoadableModuleWidget=ModuleWidget,
        ScriptedLoadableModuleLogic=ModuleLogic,
    )
    slicer.app, slicer.modules = Mock(), Mock()
    slicer.app.layoutManager().sliceWidget().sliceLogic().GetSliceOffset.return_value = 0.0
    slicer.modules.segmentations.logic.return_value = segmentations
    slicer.qSlicerSegmentEditorAbstractEffect = slicer.vtkSlicerSegmentEditorLogic
    vars(slicer.util).update(
        loadVolume=load_volume,
        saveNode=save_node,
        tempDirectory=new_folder,
        loadUI=_load_form,
        childWidgetVariables=lambda form: form.parts,
        settingsValue=lambda key, default, converter=None: settings.get(key, default),
        createProgressDialog=lambda **_: Mock(),
        confirmOkCancelDisplay=lambda text, **_: True,
        **{f"{kind}Display": _dialog(kind) for kind in ("error", "warning", "info")},
    )
