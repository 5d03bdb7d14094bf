"""The entry functions of the train, evaluate and compare stages."""
