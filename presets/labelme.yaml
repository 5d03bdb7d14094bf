# Defaults for your own dataset in labelme JSON; see docs/guides/own-data.md in the manual.
own_data: true
data: {source: labelme}
