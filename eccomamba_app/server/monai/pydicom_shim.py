"""Import this before monailabel, which imports pydicom-seg, which needs one name that pydicom 3 moved."""

import sys
from types import ModuleType

from pydicom.uid import SegmentationStorage

_moved = ModuleType("pydicom._storage_sopclass_uids")
vars(_moved)["SegmentationStorage"] = SegmentationStorage
sys.modules.setdefault(_moved.__name__, _moved)
