# Defaults for your own dataset in Pascal VOC format; see docs/guides/own-data.md in the manual.
own_data: true
data: {source: voc}
