"""Export of a trained model: as an ONNX file, or as predictions in CSV, JSON, COCO or YOLO."""
