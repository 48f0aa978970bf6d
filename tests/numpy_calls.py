"""How `test_numpy_coverage` calls each part of NumPy, and on what data."""

import numpy as np

# Each line is "names | arguments | other arguments ...". The arguments refer to the arrays of `operands`.
FUNCTIONS = {
    "numpy": """
all any | m | m, 0 | a, axis=1, keepdims=True | m, where=mv
amax amin max min nanmax nanmin | a | n, 1 | a, axis=(0, 1), keepdims=True | a, 0, None, False, 0.5 | a, 0, w
argmax argmin nanargmax nanargmin | a | a, 0 | a, axis=1, keepdims=True | a, 0, k
sum prod nansum nanprod | a | n, 0 | i, -1, "f4" | a, where=m | m, axis=0, keepdims=True | a, 0, None, w | a, initial=2
mean nanmean | a | i, 0 | n, axis=1, keepdims=True | a, 0, out=w | a, where=m
std var nanstd nanvar | a | n, 0 | z, axis=1, ddof=1 | a, 0, correction=1 | a, 0, mean=a.mean(0, keepdims=True)
median nanmedian | a | n, 0 | i, axis=1, keepdims=True
ptp count_nonzero | i | i, 0 | a, axis=1, keepdims=True
percentile nanpercentile | a, 30 | n, [10, 90], axis=0 | a, k, 1, keepdims=True
quantile nanquantile | a, 0.3 | n, [0.1, 0.9], axis=0, method="lower"
average | a | a, 1, w | a, axis=0, returned=True
cumsum cumprod nancumsum nancumprod | a | n, 0 | i, 1, "f4" | a, 1, out=b | s
cumulative_sum cumulative_prod | v | a, axis=1, include_initial=True | i, axis=0
sort argsort | a | i, 0, "stable" | a, axis=None | t
partition argpartition | a, 2 | v, [1, 3] | a, 1, axis=None
sort_complex | z | v
lexsort | (k, v) | i
searchsorted | up, range(2) | up, a | up, 0.5, "right" | [0.2, 0.6], v | v, w, sorter=v.argsort()
digitize | a, up | a, [0.3, 0.6], True
allclose isclose array_equal array_equiv | a, b | a, a | a, 0.5
angle | z | a, True
real imag iscomplex isreal iscomplexobj isrealobj | z | a | z.sum()
real_if_close | z | a | a + 0j
fix isneginf isposinf i0 sinc | a | s | a - 0.5
round around | a | a, 2 | i, -1 | a, 1, b | s
nan_to_num | n | n, nan=3.0 | n, False | i
clip | a, 0.2, 0.7 | a, None, b | i, 2, 5.5 | a, min=v | a, 0.2, 0.7, out=b | a, a_min=0.1, a_max=None
where | m, a, b | m, 1, 2.5 | m | mv, i, 0 | s > 0, s, s
select | [m, ~m], [a, b] | [m], [i], -1
piecewise | a, [m, ~m], [1, lambda x: -x]
choose | k, [v, w, v, 0] | k, [v, w], mode="wrap"
compress | mv, a, 1 | [True, False, True], v
extract | m, a
take | a, k | a, k, 1 | a, 2, axis=1 | v, [0, 9], mode="clip" | v, k, out=w | v, 1 | v, [[0], [1]]
take_along_axis | a, a.argsort(1), 1 | a, k, None
nonzero argwhere flatnonzero | m | k
put | a, k, v | v, [0, 9], 7, "wrap"
put_along_axis | a, a.argmax(1, keepdims=True), 0, 1
putmask place | a, m, v | i, m, [1, 2]
copyto | a, b | a, v, where=m | i, a, "unsafe" | a, 3
fill_diagonal | sq, 0 | a, v, True
append | a, b | a, b, 0 | v, 1 | v, [1, 2] | v, values=[1] | arr=v, values=w
insert | v, 2, 0.0 | a, [1, 2], 9, axis=1
delete | v, 2 | a, k, 1
concatenate | [a, b] | (a, i), 1 | [a, v], axis=None | [v, [1, 2]] | c | [a, b], dtype="f4" | [v[:2], v[2:]], 0, w
stack | [a, b] | (a, i), -1 | [s, s] | c | [t, t]
hstack vstack dstack column_stack | [a, b] | (v, k) | [s, s] | [c, c]
block | [[a, b], [i, a]] | [v, 1] | a
split array_split | a, 2, 1 | v, [1, 4] | a, 3, axis=-1
hsplit | a, 2 | v, [2]
vsplit | a, [1] | c, [1, 2]
dsplit | c, 2
unstack | v | a, axis=1
tile | a, 2 | v, (2, 1) | s, 3
repeat | a, 2 | a, k, 1 | a, 3, axis=0 | s, 2
resize | a, (3, 5) | v, 4
pad | a, 1 | a, ((0, 1), (2, 0)), "edge" | v, 2, constant_values=7 | v, 3, "reflect"
roll | a, 1 | a, (1, 2), (0, 1) | v, k[0]
trim_zeros | k | k * (k > 1), "f" | i * m | k * 0 | i * (a > 0.8), "b", 1 | a.sum()
reshape | a, -1 | a, (-1, 2, 3) | a, (6, -1), order="F" | a, -1, copy=True | s, (1, 1) | a, -1, order="A"
ravel | a | a, "F" | c, "K" | a, order="A" | s | a.sum()
transpose matrix_transpose | a | c
transpose | c, (1, 0, 2)
swapaxes moveaxis rollaxis | c, 0, 2 | c, -1, 0
squeeze | a[:, :1] | a[None], 0
expand_dims | a, 0 | s, (0, 1)
flip fliplr flipud rot90 | a | c
flip | a, 1
rot90 | a, 2 | c, 3, (1, 2) | a, 0
atleast_1d atleast_2d atleast_3d | s | v | a | v, c | a.sum()
broadcast_to | v, (3, 6) | s, 4
broadcast_arrays | a, v | s, v, [2.0] * v
meshgrid | v, p | v, p, k, indexing="ij" | v, p, sparse=True | v, p, copy=False
ix_ | k, k | k, [k[0], 1] | mv, k
diag diagflat | v | a | v, 1 | a, -1
diagonal trace | a | a, 1 | c, 0, 1, 2 | c, axis1=0, axis2=2
tril triu | a | a, 1 | c, k=-1 | v
diag_indices_from tril_indices_from triu_indices_from | sq
vander | v | v, 3, True
copy | a | a, "C" | a, order="F" | s
astype | a, "f4" | a, a.dtype, copy=False | i, bool | i, "U3"
zeros_like ones_like | a | a, int | a, shape=(2, 3) | t | s | a, order="F" | a, None, "C", True, 3
empty_like | a[:0] | a[:0], int
full_like | a, 2 | i, s | a, v
shape size | v | s
ndim | a | s
size | a, 1
result_type | a, i | i, 1.0 | u, 1
can_cast | a, "f4" | i, float
common_type | a, z
shares_memory may_share_memory | a, b | v, v[1:] | v[::2], v[1::2] | v, np.ones(2)
dot | a, v | v, w | a.T, b | a, 2 | s, s | c, c[0].T
inner | a, v | v, w | a, b
vdot | z, z | v, w
outer kron | v, p | a, k | v, [1, 2]
cross | p, q | a[:, :3], p
tensordot | a, b | a, b, (1, 1) | v, p, 0 | a, b, ([0], [0]) | a, v, 1
einsum | "ij,kj->ik", a, b | "ii", sq | "ii->i", sq | "ji", a | a, [0, 1], v, [1] | "...j,j", a, v, optimize=True
einsum | "ij->j", a, out=w | a, [..., 1], [1, ...] | "ij->", a
einsum_path | "i,i", v, w
convolve correlate | v, p | v, p, "same" | p, v, "valid" | v, [1, 2], "full"
cov corrcoef | a | v, w
diff | a | a, 2 | i, axis=0 | v, prepend=0 | m | d | a, 1, 0 | a, 0
ediff1d | a | v, to_end=w
gradient | v | a | a, 2.0, axis=1 | v, up
trapezoid | a | v, up | a, dx=0.5, axis=0
unwrap | a * 9 | a * 9, axis=0
interp | a, up, v | 0.5, up, v | a, [0, 1], [1, 3]
linspace logspace geomspace | s, 3, 5 | v, w, 4
linspace | s, 2, retstep=True
bincount | k | k, v, 9
histogram | a | v, 3, (0, 1) | a, up, weights=b
histogram_bin_edges | a | a, 4
histogram2d | v, w | v, w, (2, 3)
histogramdd | a[:, :2], 2
unique | i | k, True, True, True | i % 2, axis=1 | t | k, return_counts=True
unique_all unique_counts unique_inverse unique_values | i
intersect1d union1d setdiff1d setxor1d isin in1d | i, k | k, [1, 2]
intersect1d | i, k, return_indices=True
packbits | m | m, 1
unpackbits | u | u, count=5
ravel_multi_index | (k, k), (4, 4)
unravel_index | k, (2, 3) | a.argmax(), (9, 6)
poly | v
roots | s * [0, 0, 1] + [1, -5, 0]
polyadd polysub polymul polydiv polyval | v, p
polyder polyint | v | v, 2
polyfit | up, v, 2 | up, v, 1, full=True | up, v, 1, cov=True
apply_along_axis | np.sort, 1, a | lambda row: row[0] * 2, 0, a
apply_over_axes | np.sum, c, [0, 2]
datetime_as_string is_busday | d
busday_count | d, d + 9
busday_offset | d, k, "forward"
""",
    "numpy.linalg": """
cholesky inv det slogdet eigh eigvalsh eigvals eig cond matrix_rank | sq | np.stack([sq, sq * 2])
cholesky | sq, upper=True
svd qr pinv svdvals matrix_norm diagonal trace matrix_transpose matrix_rank | a | c | a.T
svd | a, False | a, compute_uv=False
qr | a, "r" | a.T, "complete" | a, mode="raw"
solve | sq, a | sq, a[:, 0]
lstsq | a.T, v | sq, a
norm | a | a, 1 | a, axis=1 | c, "fro", (1, 2), True | i
vector_norm | a | a, axis=0, ord=1 | c, axis=(0, 2), keepdims=True
matrix_power | sq, 3 | sq, -1 | sq, 0 | sq, 1
matmul | a, v | sq, a
multi_dot | [sq, a, v]
vecdot tensordot | a, b
outer | v, p
cross | p, q
tensorinv | sq, 1
tensorsolve | sq, a[:, 0]
""",
    "numpy.fft": """
fft ifft rfft irfft hfft ihfft | a | a, 9 | i, axis=0 | a, 4, 0, "ortho" | c.astype("f4"), n=1
fft2 ifft2 fftn ifftn rfft2 irfft2 rfftn irfftn | a | c | c, (5, 7), (0, 2) | a, axes=(1, 0) | c, (-1, 3), (2, 1)
fft | z, out=z
fftshift ifftshift | a | a, 1
""",
    "numpy.lib.scimath": """
arccos arcsin arctanh log log10 log2 sqrt | a / 2 | -1 - a
logn power | a + 2, b
""",
    "numpy.lib.stride_tricks": "sliding_window_view | v, 3 | a, (1, 2) | v, 2, writeable=True",
    "numpy.polynomial.polynomial": "polyval2d polygrid2d | v, w, a",
    "numpy.char": "equal not_equal greater greater_equal less less_equal | t, t[::-1] | t, 'ab c'",
    "numpy.strings": """
capitalize lower upper swapcase title encode expandtabs | t
decode | t.astype("S")
center ljust rjust zfill | t, 9
partition rpartition | t, " "
replace | t, " ", "--"
multiply | t, 2
mod | "%d", k
translate | t, {97: 98}
_join | "-", t
""",
    "numpy.lib.recfunctions": """
append_fields | r, "z", v, usemask=False
rec_append_fields | r, "z", v
apply_along_fields | np.mean, r
assign_fields_by_name | r, r[::-1].copy()
recursive_fill_fields | r[::-1].copy(), r
drop_fields rec_drop_fields | r, "x"
join_by | "x", r, r, usemask=False
rec_join | "x", r, r
merge_arrays | (r, v), flatten=True
stack_arrays | (r, r), usemask=False
rename_fields | r, {"x": "q"}
repack_fields structured_to_unstructured | r
require_fields | r, [("y", "f4")]
unstructured_to_structured | a
""",
}

COPIES = {"histogram", "repack_fields", "unstructured_to_structured"}
"""These give a copy where NumPy may give a view of an argument."""

# `f` is the function. These take ``like=``, or need a replicated tensor. `file` holds the text "1 2 3".
ON_REPLICATED = """
array asarray asanyarray ascontiguousarray asfortranarray | f([[1, 2], [3, 4]], like=a) | f(a.T, "f4", like=a)
require | f([[1, 2], [3, 4]], "f4", "F", like=a) | f(a, requirements="F", like=a)
zeros ones | f(3, like=a) | f((2, 3), int, "F", like=a)
empty | f((0, 3), like=a)
full | f((2, 3), 7, like=a) | f((2, 6), v, like=a)
arange eye identity tri | f(4, like=a) | f(4, dtype="f4", like=a)
fromfunction | f(lambda x, y: x + y, (2, 3), like=a)
frombuffer | f(b"abcd", "u1", like=a)
fromiter | f(range(4), int, like=a)
fromstring | f("1 2", sep=" ", like=a)
fromfile | f(file, sep=" ", like=a)
loadtxt genfromtxt | f(file, like=a)
save savetxt | written(f, a)
savez savez_compressed | written(lambda to: f(to, x=a), read=lambda data: np.load(data)["x"].tolist())
array2string array_repr array_str | f(a)
min_scalar_type | f(k[0])
"""

# Each is a statement or an expression.
MEMBERS = """
T mT real imag | z.@ | c.@ | i.@
real imag | z.@ = v | z.@[..., 1] = 2
all any argmax argmin max min mean prod std sum var cumsum cumprod | a.@() | i.@(0) | a.@(axis=-1) | s.@()
all any max min mean prod std sum var | c.@((0, 2), keepdims=True)
argsort nonzero ravel flatten copy conj conjugate squeeze round byteswap | a.@() | z.@() | k.@()
ravel flatten copy | a.@("F") | a.@("K") | a.@(order="A")
argpartition partition | a.@(2) | a.@(0, 0) | v.@([1, 2])
sort | a.@() | a.@(0) | a[:, ::2].@(kind="stable") | r.@(order="y")
astype | a.@("f4") | a.@(int, order="F") | a.@(a.dtype, copy=False) | i.@("S") | i.@(float, casting="safe") | s.@(int)
astype | a.@("f8", "k", copy=False) | a.@("f4", None)
base | v[1:].@ | v.copy().@
byteswap | a.@(True)
choose | k.@([v, w, v, w]) | k.@(v, w, v, w)
clip | a.@(0.2, 0.5) | a.@(max=v) | a.@(0.2, out=b)
compress | a.@(mv, 1)
conj conjugate | z.@(z)
diagonal trace | a.@() | c.@(1, 1, 2)
dot | a.@(v) | v.@(w)
dtype itemsize ndim | a.@ | t.@
dtype | v.@ = "i8"
shape size nbytes | v.@ | s.@
shape | v.@ = (2, 3) | v.@ = -1, 1
strides | v.@ | v[::2].@ | v.reshape(2, 3).T.@
fill | a.@(3) | i.@(s) | a[1:].@(np.float32(2))
flags | v.@.c_contiguous | v[::2].@["C"] | v.@.writeable | v[1:].@.owndata | np.broadcast_to(v, (2, 6)).@["W"]
flat | a.@[3] | a.@[1:9:2] | a.@[k] | a.@[-1] | list(v.@) | len(v.@) | a.@.copy() | a.@[::2] = v
flat | a.T.@[k] = w | a.@ = p
flat | np.sum(a.@) | a.@ == 0.5 | v + v.@ | np.add(v.@, 1) | a.@[...] | v[:] = w.@
getfield | z.@("f8", 8)
setfield | z.@(a, "f8", 8)
setflags | (v.@(write=False), v.flags.writeable)
put | a.@(k, v) | v.@(9, 1, mode="clip")
repeat | a.@(2) | a.@(k, axis=1)
reshape | a.@(-1) | a.@(-1, 2, 3) | a.@((6, -1), order="F") | a.@(-1, copy=True) | a.sum().@(1)
round | a.@(2) | a.sum().@(1)
searchsorted | up.@(a) | up.@(0.5, side="right")
swapaxes | c.@(0, 2)
take | a.@(k, 1) | a.@([1, 2])
to_device | a.@(a.device)
transpose | c.@() | c.@(1, 0, 2) | c.@((2, 0, 1))
view | a.@() | a.@("i8") | v.@(np.uint8) | r.@("u1") | v.@(np.ndarray)
"""

MEMBERS_ON_REPLICATED = """
item | s.@() | a.@(3) | a.@(1, 2)
tolist tobytes | a.@() | s.@()
data | a.@.tobytes()
dumps | pickle.loads(a.@()).tolist()
dump | written(a.@, read=lambda data: pickle.load(data).tolist())
tofile | (a.@(file), np.fromfile(file).tolist())
device | a.to_device(a.@)
"""

REFUSED = {
    "numpy.strings._split": ("f(t)", TypeError, "The result is an array of Python lists."),
    "numpy.strings._rsplit": ("f(t)", TypeError, "The result is an array of Python lists."),
    "numpy.strings._splitlines": ("f(t)", TypeError, "The result is an array of Python lists."),
    "numpy.lib.recfunctions.find_duplicates": ("f(r)", Exception, "It works only on masked arrays."),
    "ndarray.ctypes": ("a.ctypes", AttributeError, "There is one address per device, and writes change it."),
    "ndarray.resize": ("a.resize(3)", NotImplementedError, "Views and queued ops may refer to the memory."),
}

# Ufuncs that the first of their loops does not describe. NumPy reaches the private ones from `numpy.strings`.
UFUNCS = """
matmul | a, v | sq, a | c, c.mT | v, w | sq, a, out=b
vecdot | a, b | z, v | a, b, axis=0
matvec | a, v
vecmat | v, a.T
isnat | d
clip | a, 0.2, b
str_len isalnum isalpha isdecimal isdigit islower isnumeric isspace istitle isupper | t
_lstrip_whitespace _rstrip_whitespace _strip_whitespace | t
_lstrip_chars _rstrip_chars _strip_chars | t, "ac"
find rfind index rindex count startswith endswith | t, " ", 0, 9
_expandtabs_length | t, 4
_expandtabs _zfill | t, 7, out=np.zeros_like(t, "U9")
_center _ljust _rjust | t, 7, "*", out=np.zeros_like(t, "U9")
_replace | t, " ", "-", 1, out=np.zeros_like(t)
_slice | t, 1, 3, 1
_partition_index _rpartition_index | t, " ", k * 0 + 2, out=(np.zeros_like(t), np.zeros_like(t), np.zeros_like(t))
"""

REFUSED |= {
    f"ufunc.{name}": ("f(t, t)", TypeError, "It has loops only for StringDType, whose entries live outside the array.")
    for name in ("_partition", "_rpartition")
}


def parse(table):
    """From each name to its calls."""
    calls = {}
    for line in table.strip().splitlines():
        names, *arguments = line.split(" | ")
        for name in names.split():
            calls.setdefault(name, []).extend(arguments)
    return calls


def operands(seed, rows):
    """One device's arrays."""
    rng = np.random.default_rng(seed)
    a, b = rng.random((2, rows, 6))
    square = rng.random((rows, rows))
    words = ["".join(rng.choice(list("abcAB1"), 4)) for _ in range(6)]
    arrays = {
        "a": a,
        "b": b,
        "c": rng.random((3, rows, 4)),
        "d": np.datetime64("2024-01-01") + rng.integers(0, 300, 6),
        "i": rng.integers(1, 9, (rows, 6)),
        "k": rng.integers(0, 4, 6),
        "m": rng.random((rows, 6)) < 0.6,
        "mv": rng.permutation(6) < 3 + seed % 2,
        "n": np.where(np.eye(rows, 6, seed % 2), np.nan, a),
        "p": rng.random(3),
        "q": rng.random(3),
        "r": np.array(list(zip(rng.permutation(6), rng.random(6))), [("x", "i4"), ("y", "f8")]),
        "s": np.array(rng.random()),
        "sq": square @ square.T + np.eye(rows),
        "t": np.array([f"{word[:2]} {word[2:]}" for word in words]),
        "u": rng.integers(0, 256, 6, np.uint8),
        "up": np.sort(rng.random(6)),
        "v": rng.random(6),
        "w": rng.random(6),
        "z": a + 1j * b,
    }
    return {name: array.copy() for name, array in arrays.items()}
