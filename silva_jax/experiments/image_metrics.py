"""Scores for one whole image, channels first, with a peak of 1."""

import numpy as np
import scipy.ndimage
import skimage.measure
import skimage.metrics

_GRADIENT_SCALE = 1.4
_CONNECTIVITY_SLACK = 0.15


def image_scores(result: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    """`psnr` and `ssim`, each averaged over the channels, frames or bands, after clipping."""
    pairs = list(zip(np.asarray(truth), np.clip(result, 0, 1), strict=True))
    window = min(7, (min(truth.shape[1:]) - 1) | 1)
    psnr = [skimage.metrics.peak_signal_noise_ratio(*pair, data_range=1) for pair in pairs]
    ssim = [skimage.metrics.structural_similarity(*p, data_range=1, win_size=window) for p in pairs]
    return {"psnr": float(np.mean(psnr)), "ssim": float(np.mean(ssim))}


def spectral_angle(result: np.ndarray, truth: np.ndarray) -> float:
    """The mean angle between the pixels' spectra, in degrees."""
    a, b = (
        x / np.maximum(np.linalg.norm(x, axis=0), 1e-30) for x in map(np.float64, (result, truth))
    )
    return float(np.degrees(np.arccos(np.clip((a * b).sum(0), -1, 1))).mean())


def end_point_error(flow: np.ndarray, truth: np.ndarray) -> float:
    """In pixels, where the truth is known."""
    return float(np.nanmean(np.linalg.norm(np.subtract(flow, truth), axis=0)))


def matting_errors(alpha: np.ndarray, truth: np.ndarray, trimap: np.ndarray) -> dict[str, float]:
    """Rhemann et al.'s (2009) errors over the unknown pixels. All but `mse` are sums / 1000."""
    alpha, truth, trimap = (np.reshape(x, np.shape(x)[-2:]) for x in (alpha, truth, trimap))
    unknown = (trimap > 0) & (trimap < 1)
    # The derivative filter is scaled to unit l2 norm, as in the benchmark's evaluation code.
    impulse = scipy.ndimage.gaussian_filter(np.pad([[1.0]], 8), _GRADIENT_SCALE, (0, 1))
    slopes = [
        scipy.ndimage.gaussian_gradient_magnitude(x, _GRADIENT_SCALE, mode="nearest")
        / np.linalg.norm(impulse)
        for x in (alpha, truth)
    ]
    level = _connection_level(np.minimum(alpha, truth))
    loose = [np.where(x - level >= _CONNECTIVITY_SLACK, x - level, 0) for x in (alpha, truth)]
    return {
        "sad": float(np.abs(alpha - truth)[unknown].sum() / 1000),
        "mse": float(np.mean((alpha - truth)[unknown] ** 2)),
        "gradient": float(np.sum(np.subtract(*slopes)[unknown] ** 2) / 1000),
        "connectivity": float(np.abs(np.subtract(*loose))[unknown].sum() / 1000),
    }


def _connection_level(alpha: np.ndarray) -> np.ndarray:
    """The highest threshold, in tenths, up to which each pixel is in the largest opaque region."""
    level, connected = np.zeros(alpha.shape), np.ones(alpha.shape, bool)
    for threshold in np.arange(1, 11) / 10:
        labels = skimage.measure.label(alpha >= threshold, connectivity=1)
        sizes = np.bincount(labels.ravel(), minlength=2)[1:]
        connected &= labels == 1 + sizes.argmax()
        level[connected] = threshold
    return level
