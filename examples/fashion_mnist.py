"""The kNN figures of the Fashion-MNIST paper (Xiao, Rasul and Vollgraf, 2017).

Standardised pixels, k=5, distance weights: it reports 0.852 for p=2 and 0.854 for p=1.
Run it from the checkout, as `python -m examples.fashion_mnist`.
"""

from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import knn_array as ka
from benchmarks.datasets import fashion_mnist

train, labels, test, truth = fashion_mnist()
for p in (2, 1):
    model = make_pipeline(StandardScaler(), ka.KNeighborsClassifier(5, weights="distance", p=p))
    print(f"p={p}: accuracy {model.fit(train, labels).score(test, truth):.4f}")
