"""From a scan to its labels. Only `choice` and `suitability` load without torch."""
