# Defaults for your own dataset in CVAT XML; see docs/guides/own-data.md in the manual.
own_data: true
data: {source: cvat}
