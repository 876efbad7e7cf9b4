"""Real data for the benchmarks, read from system packages and cached outside the checkout."""

import gzip
import os
from pathlib import Path

import numpy as np

CACHE = Path(os.environ.get("KNN_ARRAY_DATA", Path.home() / ".cache" / "knn_array_data"))
DEBIAN_FASHION = Path("/usr/share/datasets/fashion-mnist")
WORDNET = Path(os.environ.get("WNSEARCHDIR", "/usr/share/wordnet"))
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def fashion_mnist():
    """Zalando's Fashion-MNIST as uint8: training pixels and labels, then the test ones."""
    if not DEBIAN_FASHION.exists():
        from sklearn.datasets import fetch_openml

        pixels, labels = fetch_openml("Fashion-MNIST", version=1, return_X_y=True, as_frame=False)
        pixels, labels = pixels.astype(np.uint8), labels.astype(np.uint8)
        return pixels[:60_000], labels[:60_000], pixels[60_000:], labels[60_000:]

    def read(name, header):
        content = gzip.decompress((DEBIAN_FASHION / f"{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    return (
        read("train-images-idx3", 16).reshape(-1, 784),
        read("train-labels-idx1", 8),
        read("t10k-images-idx3", 16).reshape(-1, 784),
        read("t10k-labels-idx1", 8),
    )


def definitions(shuffled=True):
    """Princeton WordNet's definitions of nouns, with their examples."""
    if not WORDNET.exists():
        raise SystemExit("WordNet is missing: install wordnet-base, or set WNSEARCHDIR.")
    lines = (WORDNET / "data.noun").read_text().splitlines()
    texts = [line.split("|", 1)[1].strip() for line in lines if "|" in line]
    return (
        [texts[i] for i in np.random.default_rng(0).permutation(len(texts))] if shuffled else texts
    )


def text_embeddings():
    """54,000 definitions of Princeton WordNet nouns, embedded, and their lexicographer files."""
    stored = CACHE / "wordnet-minilm.npz"
    if not stored.exists():
        from sentence_transformers import SentenceTransformer

        if not WORDNET.exists():
            raise SystemExit("WordNet is missing: install wordnet-base, or set WNSEARCHDIR.")
        lines = [line for line in (WORDNET / "data.noun").read_text().splitlines() if "|" in line]
        lines = [lines[i] for i in np.random.default_rng(0).permutation(len(lines))[:54_000]]
        texts = [line.split("|", 1)[1].split(";")[0].strip() for line in lines]
        vectors = SentenceTransformer(ENCODER, device="cpu").encode(texts, batch_size=128)
        CACHE.mkdir(parents=True, exist_ok=True)
        np.savez(stored, vectors=vectors, labels=[int(line.split()[1]) for line in lines])
    with np.load(stored) as arrays:
        return arrays["vectors"], arrays["labels"]
