# Defaults for your own dataset in a CSV file; see docs/guides/own-data.md in the manual.
own_data: true
data: {source: csv}
