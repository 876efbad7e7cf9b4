"""Classify the docstrings of four packages by package, from their TF-IDF vectors."""

import inspect

import numpy.ma
import scipy.signal
import scipy.special
import sklearn.metrics
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline

import knn_array as ka

packages = numpy.ma, scipy.signal, scipy.special, sklearn.metrics
pairs = [
    (inspect.getdoc(getattr(it, name)) or "", it.__name__) for it in packages for name in it.__all__
]
train, test, labels, truth = train_test_split(*zip(*pairs, strict=True), random_state=0)

model = make_pipeline(
    TfidfVectorizer(), ka.KNeighborsClassifier(5, metric="cosine", weights="distance")
)
print(f"accuracy {model.fit(train, labels).score(test, truth):.3f}")
print(model.predict(["design a low-pass filter", "precision and recall of a classifier"]))
