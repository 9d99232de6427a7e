"""Print a line for each study under a path: python examples/predict.py MODEL PATH"""

import sys

import mmrnet

model_folder, path = sys.argv[1:]
model = mmrnet.load_model(model_folder)
for result in model.predict_each(path):
    if result.status == "ok":
        print(f"{result.path}: {result.call} ({result.probability:.2f})")
    else:
        print(f"{result.path}: {result.status}. {result.reason}")
print("For research use.", *model.warnings)
