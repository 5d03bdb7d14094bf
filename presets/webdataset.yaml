# Defaults for your own dataset in WebDataset format; see docs/guides/own-data.md in the manual.
own_data: true
data: {source: webdataset}
