"""The few Qt widgets whose state the extension reads back. Everything else is accepted and ignored."""

import inspect
from collections import defaultdict
from types import SimpleNamespace
from unittest.mock import Mock


class Widget:
    def __init__(self):
        self.checked, self.enabled, self.value, self.toolTip = False, True, 0, ""
        self.placeModeEnabled, self._node, self._blocked = False, None, False
        self._slots = defaultdict(list)
        self.clicked = SimpleNamespace(connect=self._slots["clicked"].append)

    def __getattr__(self, name):
        return Mock()

    def connect(self, signal, slot):
        self._slots[signal.partition("(")[0]].append(slot)

    def emit(self, signal, *arguments):
        """Like PythonQt, it gives a slot as many of the arguments as it takes."""
        for slot in () if self._blocked else self._slots[signal]:
            slot(*arguments[: len(inspect.signature(slot).parameters)])

    def click(self):
        assert self.enabled, "the button is disabled"
        self.emit("clicked", False)

    def blockSignals(self, blocked):
        before, self._blocked = self._blocked, blocked
        return before

    def setChecked(self, checked):
        self.checked = checked

    def setEnabled(self, enabled):
        self.enabled = bool(enabled)

    def setValue(self, value):
        self.value = value

    def setToolTip(self, text):
        self.toolTip = text

    def setCurrentNode(self, node):
        self._node = node

    def currentNode(self):
        return self._node


class CheckBox(Widget):
    pass


class ComboBox(Widget):
    def __init__(self):
        super().__init__()
        self.items, self.currentIndex, self.typed = [], -1, None

    @property
    def count(self):
        return len(self.items)

    @property
    def currentText(self):
        return self.typed or self.itemText(self.currentIndex)

    @currentText.setter
    def currentText(self, text):
        self.setCurrentText(text)

    def setCurrentText(self, text):
        if text in self.items:
            self.setCurrentIndex(self.items.index(text))

    def setCurrentIndex(self, index):
        index = index if 0 <= index < self.count else -1
        if index != self.currentIndex:
            self.currentIndex = index
            self.emit("currentIndexChanged", index)

    def itemText(self, index):
        return self.items[index] if 0 <= index < self.count else ""

    def findText(self, text):
        return self.items.index(text) if text in self.items else -1

    def addItem(self, *icon_text_and_data):
        self.items.append(next(each for each in icon_text_and_data if isinstance(each, str)))
        if self.count == 1:
            self.setCurrentIndex(0)

    def addItems(self, texts):
        for text in texts:
            self.addItem(text)

    def clear(self):
        self.items = []
        self.setCurrentIndex(-1)


class Cell(Widget):
    def __init__(self, content):
        super().__init__()
        self.content = content

    def text(self):
        return self.content

    def flags(self):
        return 0


class Table(Widget):
    def __init__(self):
        super().__init__()
        self.rowCount = 0
        self.clear()

    def clear(self):
        self._cells, self._widgets = {}, {}

    def setRowCount(self, count):
        self.rowCount = count

    def setItem(self, row, column, cell):
        self._cells[row, column] = cell

    def item(self, row, column):
        return self._cells.get((row, column))

    def setCellWidget(self, row, column, widget):
        self._widgets[row, column] = widget

    def cellWidget(self, row, column):
        return self._widgets.get((row, column))
