# Defaults for your own dataset of class directories; see docs/guides/own-data.md in the manual.
own_data: true
data: {source: folders}
