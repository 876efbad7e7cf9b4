"""Judge an embedding by a softmax-weighted cosine vote, adding the rows as they arrive."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA

import knn_array as ka

pixels, digits = load_digits(return_X_y=True)
embedded = PCA(32, random_state=0).fit(pixels[:1500]).transform(pixels)

model = ka.KNeighborsClassifier(20, metric="cosine", weights="softmax", temperature=0.07)
for rows in np.array_split(np.arange(1500), 5):
    model.partial_fit(embedded[rows], digits[rows])
print(f"accuracy {model.score(embedded[1500:], digits[1500:]):.3f}")
