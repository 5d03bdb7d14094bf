# SODA10M with its stock annotations, which have no timestamps. This is NOT the challenge's stream:
# experiences are formed by city and period, and validation frames are held out.
scenario: {kind: attribute, by: [city, period]}
data: {root: '???'}
model: {backbone: resnet50.tv_in1k, input_size: 224}
