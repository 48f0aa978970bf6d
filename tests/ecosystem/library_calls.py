"""Calls into other libraries, a line each. `x` is a vector, `m` a matrix, `k` has labels, and `b` is a mask."""

PYTHON = """
json.dumps({"top": x.max(), "all": x[:3].tolist(), "mean": float(x.mean())})
bytes(k[:4].astype("i2")), bytearray(k[:2]), hashlib.sha256(x * 2).hexdigest(), zlib.crc32(k)
struct.unpack("2d", x[:2]), memoryview(m).shape, memoryview(m.T).f_contiguous, x.data.nbytes
file = io.BytesIO(); file.write(x + 1); file.seek(0); file.readinto(x); x
array.array("d", x[:3]).tolist(), statistics.mean(x[:4]), sorted(x[:4]), sum(x[:4]), max(k[:4]), set(k[:9])
pickle.loads(pickle.dumps(m.T)), copy.deepcopy(m), f"{x[1]:.2f} {x[:2]} {x[:2]!r}", x[1] in x
y = x + 1; ctypes.memset(x.ctypes.data, 0, 8); (x, y)
pointer = x.ctypes.data_as(ctypes.POINTER(ctypes.c_double)); x += 1; pointer[1] = 7; (pointer[0], x + 1)
address = x.__array_interface__["data"][0]; x *= 2; ctypes.c_double.from_address(address + 8).value
random.Random(0).shuffle(y := x[:9]); y, random.Random(0).choice(x), list(reversed(x[:3]))
[1, 2] * k[2], list(range(k[3])), "abc"[k[1]], {k[1]: 2}[1], math.isclose(x[0], 0), fractions.Fraction(k[2])
"""

NUMPY = """
view = numpy.lib.stride_tricks.as_strided(x, (3, 2), (8, 8)); x += 1; view[0, 0] = 9; (view, x)
view = np.lib.stride_tricks.as_strided(x, (3, 2), (8, 8)); x += 1; view[0, 0] = 9; (view, x)
masked = numpy.ma.array(x, mask=b); x += 1; masked *= 2; (masked.filled(0), x, (x + masked).count(), (masked - x).sum())
np.ma.masked_where(b, x).mean(), np.ma.masked_invalid(x).max(), np.where(np.ma.masked_less(x, 3) > 1, x, 0)
other = numpy.frombuffer(x); x += 1; other[0] = 5; (other, x * 2)
other = numpy.ndarray(3, buffer=x); y = x * 2; x += 1; other[0] = 5; (other, x, y)
other = numpy.from_dlpack(x); x += 1; other[0] = 5; (other, x * 2)
matrix = m.view(np.matrix); m += 1; (matrix[:2, :2] * m[:2, :2], m[:2, :2] * matrix[:2, :2], type(matrix).__name__)
table = np.zeros(len(x), [("a", "f8"), ("b", "i1")]); table["a"] = x; table[1]["b"] = 3; (table, table[1].item())
table = np.zeros(3, np.dtype([(("title", "a"), "u1"), ("b", "f8")], align=True)); repr(numpy.asarray(table).dtype)
table = np.rec.fromarrays([x, k], names="x,k"); (table.x, np.sort(np.array(table), order="k")[:3])
days = k.astype("M8[D]"); numpy.asarray(days)[0] = 7; (days > datetime.date(1970, 1, 3))[:9], days.max()
(x[:3] + np.array([1, 2, fractions.Fraction(1, 2)])).tolist(), (x == None).any(), np.array([x[:2], None], object).shape
np.concatenate(collections.deque([x, x])), np.stack(tuple(m[:2])), numpy.sum([x, x], axis=0)
with np.nditer(x[:9], op_flags=["readwrite"]) as each: [one.__imul__(2) for one in each]
y = x.copy(); y.resize(len(x) + 2, refcheck=False); y[-1] = 3; y
x.flat[::2] = 1; m.flat = [1, 2]; (x, m, m.T.flat[3], list(m[:2, :2].flat), m.flat[1:4])
x[1:].base is x, x.base, m.T[1].base is m, repr(m.T.flags), x.flags["C_CONTIGUOUS"], x.flags.owndata
x.flags.writeable = False; numpy.asarray(x).flags.writeable, memoryview(x).readonly
type(x[0]) is np.float64, x.dtype.type is np.float64, np.float32(x[:2]), np.issubdtype(k.dtype, np.integer)
np.polynomial.Polynomial.fit(x[:9], x[:9] ** 2, 2)(x[:3]), np.poly1d(x[:3])(x[:2]), np.polyval(x[:3], x[:2])
rows = np.zeros(len(x), "f8,f8"); rows["f0"] = np.sin(x); rows[1]["f1"] = -3; rows
np.sum(x.flat), np.sin(m.T.flat), np.sort(m.flat), numpy.lib.recfunctions.merge_arrays(x[:3])
host = numpy.zeros(3); np.atleast_2d(x, host)[1][0] = 4; host
np.frombuffer(x)[0] = 7; np.require(x, None, "O")[1] = 8; x
y = np.array(m, order="F"); y.resize(m.shape[::-1]); numpy.testing.assert_equal({"a": x[:3]}, {"a": x[:3]}); y
np.char.add(k[:3].astype(str), "a"), k[:3].astype("T").tolist(), np.vectorize(lambda each: each + 1)(x[:4])
"""

PANDAS = """
table[b].a.sum(), table.iloc[b].a.sum(), table.loc[b, "a"].sum(), table.a[b].sum(), table.index[b][:3].tolist()
table.loc[b, "a"] = -x[b]; table["b"] = b; table["y"] = x * 2; table
table.iloc[k[:9]], table.a.iloc[k[:4]], table.take(k[:3]), table.loc[k[:3]], table.drop(k[:2]).shape
pandas.DataFrame(m).sum(), pandas.DataFrame({"x": x, "b": b}), pandas.Series(x, index=k), pandas.Index(k)
table.groupby(k).a.sum(), table.a.groupby(k).mean(), pandas.crosstab(k, b), pandas.Series(k).value_counts()
x * table.a, table.a * x, x - table.a, x > table.a, np.maximum(x, table.a), np.where(b, table.a, x), x @ table.a
m[:2, :2] + pandas.DataFrame(numpy.eye(2)), pandas.DataFrame(numpy.eye(2)) @ m[:2, :2]
x += table.a; x[b] = table.a[b]; x[table.a > 3], np.asarray(x)
table.a.where(b, x), table.a.mask(b), table.a.isin(x[:3]), table.assign(c=x), table.a.clip(x * 0, x / 2)
pandas.cut(x, 3).codes, pandas.qcut(x, 2).codes, pandas.unique(k), pandas.factorize(k)[0], pandas.Categorical(k).codes
pandas.isna(x), pandas.to_numeric(x), pandas.to_datetime(k[:3], unit="D"), pandas.get_dummies(k[:9])
pandas.MultiIndex.from_arrays([k, b])[:2].tolist(), table.set_index(k).index[:3].tolist(), table.reindex(k[:3])
np.mean(table), np.sum(table.a), np.unique(table.a), np.array(table), np.column_stack([x, table.a]), np.log1p(table.a)
series, index = pandas.Series(x), pandas.Index(x); series[0] = 4; x[1] = 9; (x, series, index)
pandas.DataFrame(np.zeros(3, "f8,i4")), pandas.DataFrame(m[:0]), pandas.Series(x[:0]), pandas.Series(x[0, ...], [0, 1])
table[b] = 0; table[table > 3] = 1; (table + x[:, None], table.where(table < 1, x[:, None]))
pandas.DataFrame(m[:2, :2], index=[k[:2], b[:2]]), table[:9].merge(table[:9], left_on=x[:9], right_on=x[:9])
cells = xarray.DataArray(m); cells[[1, 2], [0, 1]] = 0; m
table.a.map(dict(zip(x[:3], k))), table.a.searchsorted(x[:2]), table.a.quantile(x[:2] / 9), table.a.repeat(k)[:9]
"""

SCIPY = """
labels = np.zeros(m.shape, "i4"); ndimage.label(m % 3 > 0, output=labels), labels
out = np.zeros(m.shape, bool); ndimage.binary_dilation(m % 7 == 0, output=out); out
out = np.zeros_like(m); ndimage.uniform_filter(m, 3, output=out); ndimage.morphological_gradient(out, 2, output=m); m
ndimage.map_coordinates(m, np.ones((2, 3)), order=1), ndimage.sum_labels(x, k, [1, 2]), ndimage.maximum_position(m)
far = np.zeros(9); ndimage.distance_transform_edt(k[:9], distances=far); far
scipy.sparse.linalg.cg(np.eye(9), x[:9])[0], scipy.signal.find_peaks(k, height=x * 0)[0], warp(m[:4], np.eye(3))
GridSearchCV(Ridge(), {"alpha": x[1:3]}, cv=2).fit(m[:4], x[:4]).best_params_
scipy.linalg.solve(m[:4, :4] + np.eye(4), x[:4]), scipy.linalg.norm(x), scipy.linalg.toeplitz(x[:3])
scipy.fft.rfft(x), scipy.signal.lfilter([1, 1], [1], x), scipy.signal.find_peaks(k)[0], scipy.special.expit(x)
matrix = scipy.sparse.csr_array((x, (k, k))); matrix @ x[:5], x[:5] @ matrix, (matrix * x[:5]).toarray()
scipy.interpolate.CubicSpline(x[:9], x[:9] ** 2)(x[:3]), scipy.spatial.cKDTree(m[:, :2]).query(m[:2, :2])
scipy.optimize.minimize(lambda p: np.sum((p - x[:2]) ** 2), np.ones(2)).x, scipy.stats.describe(x).variance
scipy.integrate.solve_ivp(lambda t, y: np.array([y[1], -y[0]]), (0, 1), x[:2]).y, scipy.integrate.simpson(x)
scipy.integrate.odeint(lambda y, t: -np.array(y), x[1:3], x[:3]), scipy.optimize.fsolve(lambda p: p - x[:2], x[2:4])
scipy.optimize.curve_fit(lambda t, a: a * np.sqrt(t), x[:9], x[:9])[0], scipy.stats.norm(x[1]).pdf(x[:3])
"""

PICTURES = """
Image.fromarray((m % 256).astype(np.uint8)).tobytes(), Image.fromarray(m.T.astype("f4")).size
Image.fromarray(np.dstack([m % 256] * 3).astype("u1")).getpixel((1, 1)), Image.fromarray(m > 3).mode
pixels = np.array(Image.new("RGB", (4, 3), "red")); pixels[0] = 0; (pixels, np.asarray(Image.fromarray(pixels)))
axes = Figure().subplots(); axes.plot(x[:99], k[:99])[0].get_xydata(), axes.hist(x, 3)[0], axes.imshow(m).get_clim()
axes = Figure().subplots(); axes.scatter(x[:9], x[:9], s=x[:9], c=k[:9]).get_offsets().data, len(axes.bar(k[:3], x[:3]))
axes = Figure().subplots(); axes.contourf(m[:4, :4]).levels, axes.quiver(m[:3, :3], m[:3, :3]).U
Figure().subplots().pcolormesh(m[:4]).norm.vmax
"""

FILES = """
pyarrow.array(x).to_numpy(), str(pyarrow.array(k.astype("i1")).type), pyarrow.table({"x": x, "b": b}).to_pandas()
pyarrow.array(x).take(pyarrow.array(k[:3])).to_pylist(), np.array(pyarrow.array(x)) + x
x[0] = np.nan; pyarrow.array(x, from_pandas=True).null_count, pyarrow.array(k, mask=b), pyarrow.array([k[:2], k[:3]])
with h5py.File(io.BytesIO(), "w") as file: file["m"] = m.T; file["m"][1] = m[:, 0]; x = file["m"][:]
with h5py.File(io.BytesIO(), "w") as file: file.create_dataset("x", data=x * 2); x = x + file["x"]
with h5py.File(io.BytesIO(), "w") as file: file["x"] = x; x = file["x"][k[:3]], np.array(file["x"]), file["x"][b]
"""

NUMBA = """
total(x), total(m), total(m.T), total(k[::2]), typed_total(x * 2)
y = x + 1; double(x[1:]); (x, y)
squares(x), hypotenuse(x, x), total_of_pair((x, x))
"""
