"""Calls of SciPy's array API functions. As a program, it compares each on tensors with the same on NumPy's arrays.

SciPy reads SCIPY_ARRAY_API when it is imported, so this needs a process of its own.
"""

import json
import sys
import traceback
import warnings

import numpy as np

import parallel_device as pdev

# For each module: arguments, and the functions that are called with them.
TABLE = {
    "stats": {
        "x": """circmean circstd circvar describe differential_entropy iqr jarque_bera kstat kstatvar kurtosis
            kurtosistest lmoment median_abs_deviation mode normaltest rankdata sem sigmaclip skew skewtest tmax tmean
            tmin tsem tstd tvar variation wilcoxon zscore""",
        "m, axis=1": "describe iqr kurtosis median_abs_deviation mode rankdata sem skew variation zscore",
        "gaps, nan_policy='omit'": "kurtosis skew tmean zscore",
        "gaps": "iqr mode rankdata sem",
        "p": "chisquare combine_pvalues entropy false_discovery_control gmean gstd gzscore hmean power_divergence",
        "k": "gmean mode rankdata skew",
        "single": "describe sem zscore",
        "x, y": """alexandergovern ansari bartlett brunnermunzel chatterjeexi cramervonmises_2samp epps_singleton_2samp
            f_oneway fligner kruskal levene mannwhitneyu mood pearsonr spearmanrho ttest_ind ttest_rel wilcoxon zmap""",
        "m, m**3, axis=1": "mannwhitneyu pearsonr ttest_ind",
        "x[:2], y[:2]": "pearsonr",
        "x, xp.ones_like(x)": "pearsonr",
        "x, y, p": "friedmanchisquare",
        "x, special.ndtr": "cramervonmises ks_1samp",
        "x, 0.2": "quantile trim_mean ttest_1samp",
        "x, p[:3]": "quantile",
        "p, 3": "moment pmean",
        "0.5, p": "boxcox_llf yeojohnson_llf",
        "m": "directional_stats",
        "x, p, 9, y, p, 12": "ttest_ind_from_stats",
        "(x,), xp.mean, n_resamples=20, rng=0": "bootstrap",
        "(x, y), lambda a, b, axis: xp.mean(a - b, axis=axis), n_resamples=20, rng=0": "permutation_test",
        "x, normal(), xp.mean, n_resamples=20": "monte_carlo_test",
        "lambda a, axis: stats.ttest_1samp(a, 0.0, axis=axis).pvalue, normal(), k[:2] + 9, n_resamples=20": "power",
    },
    "special": {
        "p": """cbrt cosdg cosm1 cotdg digamma ellipk ellipkm1 entr erf erfc erfcx erfinv exp1 exp10 exp2 expi expit
            exprel gamma gammaln gammasgn i0 i0e i1 i1e j0 j1 k0 k0e k1 k1e log_ndtr log_softmax loggamma logit
            logsumexp ndtr ndtri psi rgamma sinc sindg softmax spence tandg y0 y1 zeta zetac""",
        "p + 1, p": """betaln binom boxcox boxcox1p chdtr chdtrc chdtri gammainc gammaincc gammainccinv gammaincinv huber
            inv_boxcox inv_boxcox1p kl_div pdtr pdtrc poch pseudo_huber rel_entr stdtr stdtrit xlog1py xlogy""",
        "k, p": "expn pdtri polygamma yn",
        "2.0, p": "chdtr xlogy",
        "k, k + 2, p": """bdtr bdtrc bdtri betainc betaincc betaincinv fdtr fdtrc fdtri gdtr gdtrc hyp1f1 lpmv nbdtr
            nbdtrc nbdtri radian""",
        "p + 2, 2": "multigammaln",
        "m, axis=1": "log_softmax logsumexp softmax",
        "x, b=y, return_sign=True": "logsumexp",
        "x + 1j * y": "erf logsumexp",
    },
    "fft": {
        "m": """dct dctn dst dstn fft fft2 fftn fftshift hfft hfft2 hfftn idct idctn idst idstn ifft ifft2 ifftn ifftshift
            ihfft ihfft2 ihfftn irfft irfft2 irfftn rfft rfft2 rfftn""",
        "single, n=7, norm='ortho'": "dct fft irfft rfft",
        "m, s=(4, 4), axes=(0, 1)": "fftn rfft2 rfftn",
        "x, 0.1, 0.5": "fht ifht",
        "8, 0.5, xp=xp": "fftfreq rfftfreq",
    },
    "signal": {
        "x, b": "convolve correlate deconvolve fftconvolve oaconvolve",
        "x, y, method='fft'": "convolve correlate",
        "k, k": "convolve correlate",
        "xp.tile(x, 20), b": "oaconvolve",
        "m, m[:2, :2]": "convolve convolve2d correlate2d fftconvolve",
        "x": "cspline1d detrend envelope hilbert medfilt qspline1d wiener",
        "m": "detrend hilbert2 medfilt2d wiener",
        "xp.tile(m, (8, 4))": "spline_filter",
        "xp.tile(m, (8, 4)), 1.0": "cspline2d",
        "x, p * 9": "cspline1d_eval qspline1d_eval",
        "b, a": "bilinear freqs freqz lfilter_zi lp2bp lp2bs lp2hp lp2lp normalize tf2sos tf2zpk",
        "(b, a)": "bode group_delay",
        "b, a, x": "filtfilt lfilter lfiltic",
        "sos": "freqz_sos sos2tf sos2zpk sosfilt_zi sosfreqz",
        # SciPy needs to own its copy of the coefficients, and makes one only to change their dtype.
        "xp.astype(sos, xp.float32), x": "sosfilt",
        "-p[:2], -p[2:4], 2.0": "freqs_zpk freqz_zpk lp2bp_zpk lp2bs_zpk lp2hp_zpk lp2lp_zpk zpk2sos zpk2tf",
        "-p[:2], -p[2:4], 2.0, 10.0": "bilinear_zpk",
        "3, band": "firwin",
        "3, band, 'bandpass'": "bessel butter",
        "3, band, btype='bandpass', output='sos'": "iirfilter",
        "3, 5, band, 'bandpass'": "cheby1 cheby2",
        "3, 1, 40, band, 'bandpass'": "ellip",
        "band[0], band[1], 3, 40": "buttord cheb1ord cheb2ord ellipord iirdesign",
        "3, xp=xp": "besselap buttap",
        "3, 2, xp=xp": "cheb1ap cheb2ap savgol_coeffs",
        "3, 1, 40, xp=xp": "ellipap",
        "0.25, 30, xp=xp": "iircomb iirnotch iirpeak",
        "0.25, 'iir', fs=2, xp=xp": "gammatone",
        "'hann', 8, xp=xp": "get_window",
        "5, xp.asarray([0, 0.3, 0.6, 1]), xp.asarray([1.0, 1, 0, 0])": "firls firwin2",
        "9, xp.asarray([0, 0.1, 0.3, 0.5]), xp.asarray([1.0, 0])": "remez",
        "signal.firwin(9, band)": "minimum_phase",
        "x, 3": "gauss_spline resample vectorstrength",
        "x, 3, 2": "resample_poly savgol_filter",
        "b, x, 3, 2": "upfirdn",
        "m, xp.ones((3, 3)), 2": "order_filter",
        "m[:2, :2], m[:2, :1], m[:1, :2]": "abcd_normalize",
    },
    "signal.windows": {
        "8, xp=xp": """barthann bartlett blackman blackmanharris bohman boxcar cosine exponential flattop hamming hann
            lanczos nuttall parzen taylor triang tukey""",
        "8, 50, xp=xp": "chebwin gaussian general_hamming kaiser kaiser_bessel_derived",
        "8, 2, 3, xp=xp": "general_gaussian",
        "8, b": "general_cosine",
    },
    "integrate": {
        "x[:17]": "cumulative_simpson cumulative_trapezoid romb trapezoid",
        "x, x=xp.cumulative_sum(p)": "cumulative_simpson cumulative_trapezoid trapezoid",
        "m, axis=0, initial=0": "cumulative_simpson cumulative_trapezoid",
        "lambda t: xp.sum(t * t, axis=-1), band, band + 1": "cubature",
        "lambda t: xp.sum(t * t, axis=0), band, band + 1, n_points=16, qrng=stats.qmc.Halton(2, seed=0)": "qmc_quad",
        "xp.exp, band, band + 1": "tanhsinh",
        "lambda n: 1 / n**2, xp.ones(2), xp.asarray([9, xp.inf]), maxterms=64": "nsum",
    },
}
CALLS = [
    f"{module}.{name}({arguments})"
    for module, rows in TABLE.items()
    for arguments, names in rows.items()
    for name in names.split()
]
CALLS += [
    "stats.pearsonr(x, y).confidence_interval()",
    "stats.ttest_ind(x, y).confidence_interval()",
]


def variables(xp):
    from scipy import fft, integrate, signal, special, stats

    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, 24))
    data = {"x": x, "y": y, "p": rng.uniform(0.1, 0.9, 24), "k": rng.integers(1, 5, 24), "m": rng.normal(size=(5, 12))}
    data |= {"gaps": np.where(x > 1, np.nan, y), "single": x.astype(np.float32), "band": [0.2, 0.4]}
    data |= {"b": [0.2, 0.4, 0.2], "a": [1.0, 0.4, 0.2], "sos": [[0.2, 0.4, 0.2, 1.0, 0.4, 0.2]]}

    def normal():
        draws = np.random.default_rng(1)
        return lambda size: xp.asarray(draws.normal(size=size))

    modules = {"fft": fft, "integrate": integrate, "signal": signal, "special": special, "stats": stats}
    return {name: xp.array(each) for name, each in data.items()} | modules | {"xp": xp, "normal": normal}


def leaves(result):
    if isinstance(result, tuple | list):
        return [leaf for each in result for leaf in leaves(each)]
    if type(result).__module__.startswith("scipy"):
        fields = result if isinstance(result, dict) else vars(result)
        return leaves([each for name, each in sorted(fields.items()) if not name.startswith("_")])
    return [result]


def outcome(call, xp):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = leaves(eval(call, variables(xp)))
        values = [np.asarray(leaf) for leaf in found]
    return found, values, {each.category for each in caught}


def compare(call, dev):
    _, expected, expected_warnings = outcome(call, np)
    found, values, caught = outcome(call, dev.numpy)
    for got, wanted in zip(values, expected, strict=True):
        if wanted.dtype.kind in "fc":
            np.testing.assert_allclose(got, wanted, 1e-5 if wanted.real.itemsize == 4 else 1e-9, 1e-12, strict=True)
        else:
            np.testing.assert_array_equal(got, wanted, strict=True)
    assert caught <= expected_warnings, caught
    assert any(isinstance(leaf, pdev.ParallelTensor) for leaf in found), "no result is a tensor"


def main(calls):
    failures = {}
    with pdev.ParallelDevice(2) as dev:
        for call in calls:
            try:
                compare(call, dev)
            except Exception:
                failures[call] = traceback.format_exc()
    json.dump(failures, sys.stdout)


if __name__ == "__main__":
    main(sys.argv[1:] or CALLS)
