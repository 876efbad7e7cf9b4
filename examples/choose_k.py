"""The boundary smooths as k grows, and cross-validation says where to stop. Writes choose_k.png."""

import matplotlib.pyplot as plt
import pandas as pd
from sklearn.datasets import make_moons

import knn_array as ka

points, moon = make_moons(400, noise=0.3, random_state=1)
X = pd.DataFrame(points, columns=["east", "north"])
y = pd.Series(moon, name="moon").map({0: "upper", 1: "lower"})

chosen = ka.KNeighborsClassifierCV(range(1, 152, 2), cv=10).fit(X, y)
best = chosen.best_params_["n_neighbors"]
print(f"k={best}: accuracy {chosen.best_score_:.3f}")

figure, axes = plt.subplots(1, 4, figsize=(14, 3.4), layout="constrained")
for ax, k in zip(axes, (1, best, 151), strict=False):
    ka.plot_decision_boundary(ka.KNeighborsClassifier(k).fit(X, y), X, y, ax=ax).set_title(f"k={k}")
ka.plot_k_selection(chosen, ax=axes[3])
figure.savefig("choose_k.png", dpi=80)
