# The SSLAD 2021 challenge's stream, with the configuration of the challenge report.
data: {root: '???'}
model: {backbone: resnet50.tv_in1k, input_size: 224}
