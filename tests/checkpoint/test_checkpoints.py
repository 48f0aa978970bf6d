"""Checkpoints come back as they were saved, or are refused."""

import copy
import io
import json
import os
import random
import signal
import zlib

import fsspec
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import ROOT, assert_components, occupied, run_script

import parallel_device as pdev
from parallel_device._checkpoint import file as checkpoint_file
from parallel_device._checkpoint import tree as checkpoint_tree

FIXTURE = ROOT / "tests" / "data" / "version1.safetensors"
DTYPES = [*"?bBhHiIlLqQefdgFDG", ">i4", ">f8", ">c8", ">c16", "M8[ns]", ">m8[25s]", "S3", ">U2"]
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals, limits and permissions")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


@pytest.fixture
def library():
    return pytest.importorskip("safetensors.numpy")


@pytest.fixture
def url(tmp_path):
    yield (url := f"memory://{tmp_path.name}/state")
    fsspec.filesystem("memory").rm(url)


def parts_of(data):
    """A file's header, with its manifest taken out, the manifest, and the arrays' bytes."""
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    return header, json.loads(header["__metadata__"].pop("manifest")), data[end:]


def sealed(header, manifest, body):
    """A file whose manifest has the right checksum, whatever it says."""
    text = manifest if isinstance(manifest, str) else json.dumps(manifest)
    if isinstance(metadata := header.get("__metadata__"), dict):
        header = header | {"__metadata__": metadata | {"manifest": text, "crc32": f"{zlib.crc32(text.encode()):08x}"}}
    encoded = json.dumps(header).encode()
    return len(encoded).to_bytes(8, "little") + encoded + body


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_and_layout(dev, path, dtype):
    block = np.arange(24).reshape(4, 6).astype(dtype)
    arrays = [block, block.T, block[::-1, 1::2], block[:0], block[1, 1, ...], np.broadcast_to(block[0], (2, 6))]
    strided = dev.shard(block)[:, ::-2]
    pdev.save(path, [arrays, dev.replicate(arrays), pdev.Variable(strided), strided, block[1, 2]])
    host, replicated, variable, tensor, scalar = pdev.load(path, dev)
    for array, on_host, on_devices in zip(arrays, host, replicated, strict=True):
        assert type(on_host) is np.ndarray and on_host.flags.writeable
        assert_array_equal(on_host, array, strict=True)
        assert_array_equal(np.asarray(on_devices), array, strict=True)
    for each in (variable, tensor):
        assert_components(each, block[:2, ::-2], block[2:, ::-2])
    assert (type(variable), type(tensor)) == (pdev.Variable, pdev.ParallelTensor)
    assert isinstance(scalar, np.generic) and (scalar.dtype, scalar) == (block[1, 2].dtype, block[1, 2])


def test_plain_safetensors_opens_every_dtype(path, library):
    pdev.save(path, [np.arange(3).astype(dtype) for dtype in DTYPES])
    assert library.load_file(path).keys() == pdev.CheckpointReader(path).shapes.keys()


def test_plain_values_and_structure(dev, path):
    tree = {"z": (1, [2.5, None], ()), "a": {7: True, None: "é\n\ud800", 0.5: 10**30}, "": [float("inf"), -0.0]}
    for each in (tree, None, [], "text"):
        pdev.save(path, each)
        assert repr(pdev.load(path, dev)) == repr(each)


def test_the_file_opens_in_plain_safetensors(dev, path, library):
    block = np.arange(6.0).reshape(3, 2)
    pdev.save(path, {"layer": [{"w": dev.replicate(block).T}], "x": dev.shard(block), "z": np.array([1 + 2j])})
    expected = {"layer/0/w": block.T, "x/0": block[:2], "x/1": block[2:], "z": np.array([[1.0, 2.0]])}
    np.testing.assert_equal(library.load_file(path), expected)


def test_the_version_1_file_loads(dev):
    tree = pdev.load(FIXTURE, dev)
    assert type(tree["w"]) is pdev.Variable
    assert_array_equal(np.asarray(tree["w"]), np.array([[1, 2], [3, 4]], np.float32), strict=True)
    assert_components(tree["rows"], np.array([0, 1], np.int16), np.array([2], np.int16))
    assert_array_equal(tree["host"][0], np.array([1 + 2j], ">c16"), strict=True)
    assert repr((tree["host"][1], tree["plain"])) == repr((np.float16(0.5), [3, "text", None, {1: True}]))
    assert tree["rng"].random() == np.random.default_rng(1).random()
    assert_array_equal(dev.gather(tree["draws"].random(2)), dev.gather(dev.default_rng(2).random(2)))


@pytest.mark.parametrize("kind", ["PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64"])
@pytest.mark.parametrize("seed", [5, [1, 2**80], np.arange(3), None])
def test_host_generators_go_on_where_they_were(dev, path, kind, seed):
    rng = np.random.Generator(getattr(np.random, kind)(seed)).spawn(2)[1]
    rng.random(3, np.float32), rng.spawn(1)
    pdev.save(path, rng)
    loaded = pdev.load(path, dev)
    assert_array_equal(loaded.random(5, np.float32), rng.random(5, np.float32))
    assert loaded.spawn(1)[0].random() == rng.spawn(1)[0].random()


def test_device_generators_count_queued_draws_and_extend_to_more_devices(dev, path):
    rng = dev.default_rng(3)
    with occupied(dev):
        rng.normal(size=3)
    pdev.save(path, rng)
    expected = dev.gather(rng.random(1))
    assert_array_equal(dev.gather(pdev.load(path, dev).random(1)), expected)
    with pdev.ParallelDevice(5) as five:
        with pytest.raises(ValueError, match="reshard_axis"):
            pdev.load(path, five)
        draws = five.gather(pdev.load(path, five, reshard_axis=0).random(1))
    assert_array_equal(draws[:2], expected)
    assert len(set(draws)) == 5


@pytest.mark.parametrize("count", [1, 3])
def test_resharding(dev, path, count):
    block = np.arange(10, dtype=">i2").reshape(2, 5)
    pdev.save(path, {"w": dev.replicate(block), "x": pdev.Variable(dev.shard(block, 1))})
    with pdev.ParallelDevice(count) as other:
        with pytest.raises(ValueError, match="'x' was saved from 2 devices"):
            pdev.load(path, other)
        with pytest.raises(ValueError, match="'x' cannot be joined"):
            pdev.load(path, other, reshard_axis=0)
        tree = pdev.load(path, other, reshard_axis=-1)
        assert tree["w"].is_replicated and not tree["x"].is_replicated
        assert_components(tree["x"], *np.array_split(block, count, 1))


@pytest.mark.parametrize("count", [1, 3])
def test_each_entry_is_resharded_along_its_own_axis(dev, path, count):
    table = np.arange(16.0).reshape(4, 4)
    tied = pdev.Variable(dev.shard(table, 1))
    pdev.save(path, {"rows": [dev.shard(table)], "layer": {"w": tied}, "again": tied, "rng": dev.default_rng(0)})
    with pdev.ParallelDevice(count) as other:
        for name in ("layer/w", "again"):
            tree = pdev.load(path, other, reshard_axis={"rows/0": 0, name: 1})
            assert_components(tree["rows"][0], *np.array_split(table, count))
            assert_components(tree["layer"]["w"], *np.array_split(table, count, 1))
            assert tree["again"] is tree["layer"]["w"]
        for axes, error, message in [
            ({"rows/0": 0}, ValueError, "'layer/w' was saved from 2 devices.*reshard_axis={'layer/w'"),
            ({"rows/0": 0, "w": 1}, ValueError, r"names \['w'\].*'layer/w'"),
            ({"rows/0": 0, "layer/w": 1, "again": 0}, ValueError, "needs one axis"),
            ({"rows/0": 2, "layer/w": 1}, ValueError, "'rows/0' cannot be joined along axis 2"),
            ({"rows/0": 0, "layer": {"w": 1}}, TypeError, "flat dict"),
            ([0, 1], TypeError, "flat dict"),
        ]:
            with pytest.raises(error, match=message):
                pdev.load(path, other, reshard_axis=axes)


def test_paths_and_urls(dev, tmp_path, url):
    local = tmp_path / "new" / "folder" / "state"
    for step, where in enumerate([local, str(local), f"file://{local}", f"file:{local}", f"local://{local}", url, url]):
        pdev.save(where, np.array(step))
        assert pdev.load(where, dev) == pdev.CheckpointReader(where).read("value") == step
    assert os.listdir(local.parent) == ["state"]
    with pytest.raises(FileNotFoundError):
        pdev.load(tmp_path / "missing", dev)
    with pytest.raises(TypeError, match="CheckpointReader"):
        pdev.load(local, None)


@posix_only
def test_saving_keeps_links_and_permissions(dev, path):
    pdev.save(path, 1)
    path.chmod(0o600)
    (link := path.with_name("latest")).symlink_to(path)
    pdev.save(link, 2)
    assert (pdev.load(path, dev), path.stat().st_mode & 0o777, link.is_symlink()) == (2, 0o600, True)


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def test_what_cannot_be_saved_leaves_the_previous_file(dev, path):
    one, loop = np.ones(1), []
    loop.append(loop)
    pdev.save(path, nested(100))
    for tree, error, message in [
        ({"a/b": one, "a": {"b": one}}, ValueError, "'a/b'"),
        ({"x": dev.shard(one), "x/1": one}, ValueError, "'x/1'"),
        ({1: one, "1": one}, ValueError, "'1'"),
        ({"__metadata__": one}, ValueError, "__metadata__"),
        (nested(101), ValueError, "100 levels"),
        (loop, ValueError, "100 levels"),
        ({"f": print}, TypeError, "'f'"),
        ({(1, 2): one}, TypeError, "keys"),
        (np.zeros(1, "i4,f4"), TypeError, "fields"),
        (np.array([None]), TypeError, "object"),
        (np.random.default_rng(np.random.SeedSequence(0, pool_size=300)), ValueError, "pool"),
        ({"s": {1}}, TypeError, "set"),
    ]:
        with pytest.raises(error, match=message):
            pdev.save(path, tree)
    with pytest.raises(ZeroDivisionError):
        pdev.save(path, pdev.op(lambda x: 1 // 0)(dev.device_ids))
    assert pdev.load(path, dev) == nested(100)
    assert os.listdir(path.parent) == [path.name]


def test_a_newer_version_says_to_upgrade(dev, path):
    header, manifest, body = parts_of(FIXTURE.read_bytes())
    header["__metadata__"]["version"] = "3"
    path.write_bytes(sealed(header, manifest, body))
    with pytest.raises(pdev.CheckpointError, match=r"version 3.*Upgrade"):
        pdev.load(path, dev)


@pytest.mark.parametrize(
    "metadata",
    [
        None,
        {"format": "pt"},
        {"version": "7"},
        {"manifest": "weights.txt", "crc32": "0"},
        {"format": "pt", "version": "1", "manifest": "{}", "crc32": f"{zlib.crc32(b'{}'):08x}"},
        {"manifest": '{"entries": ["a/w"]}', "crc32": "0"},
    ],
)
def test_another_programs_file_is_a_flat_dict(dev, path, metadata, library):
    arrays = {"a/w": np.arange(6, dtype=np.float16).reshape(2, 3), "b.0": np.array(True), "none": np.ones((0, 2))}
    arrays["half"] = np.arange(3).astype(ml_dtypes.bfloat16)
    library.save_file(arrays, path, metadata)
    loaded, reader = pdev.load(path, dev), pdev.CheckpointReader(path)
    assert loaded.keys() == arrays.keys() == reader.shapes.keys()
    for name, array in arrays.items():
        assert_array_equal(np.asarray(loaded[name]), array, strict=True)
        assert_array_equal(reader.read(name), array, strict=True)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(pdev.CheckpointError, match="damaged"):
        pdev.load(path, dev)


def test_a_dtype_of_less_than_a_byte_is_refused_by_name(dev, path):
    path.write_bytes(sealed({"w": {"dtype": "F4", "shape": [2], "data_offsets": [0, 1]}}, "", b"0"))
    with pytest.raises(pdev.CheckpointError, match=r"'w'.*F4"):
        pdev.load(path, dev)


@pytest.mark.parametrize("name", [name for name in dir(ml_dtypes) if name.startswith(("bfloat", "float8", "int4"))])
def test_small_floats_come_back(dev, path, name):
    data = np.array([[1, 2], [4, 1]]).astype(getattr(ml_dtypes, name)).T
    pdev.save(path, [data, dev.shard(data), pdev.Variable(dev.replicate(data))])
    host, *tensors = pdev.load(path, dev)
    for back in (host, *dev.gather(tensors)):
        assert (back.dtype, back.tobytes()) == (data.dtype, data.tobytes())


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_pytorch_shares_small_floats(dev, path, name):
    torch, files = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    files.save_file({"w": torch.tensor([0.5, -3.0]).to(getattr(torch, name))}, path)
    pdev.save(path, pdev.load(path, dev))
    back = files.load_file(path)["w"]
    assert (back.dtype, back.float().tolist()) == (getattr(torch, name), [0.5, -3.0])


def test_float8_in_a_version_1_file_loads(dev):
    back = np.asarray(pdev.load(FIXTURE.with_name("version1-float8.safetensors"), dev)["w"])
    assert (back.dtype, back.astype(float).tolist()) == (ml_dtypes.float8_e5m2, [0, 1, 2, 3])


@pytest.mark.parametrize("shape", [(50, 7), (2, 3, 40), (1, 300)])
def test_large_arrays_are_written_in_pieces(dev, path, monkeypatch, shape):
    monkeypatch.setattr(checkpoint_file, "_PIECE_BYTES", 100)
    array = np.random.default_rng(0).random(shape).astype(">f8")
    pdev.save(path, [array, array.T])
    for back, wanted in zip(pdev.load(path, dev), [array, array.T], strict=True):
        assert_array_equal(back, wanted, strict=True)


def test_every_truncation_and_bit_flip_is_found(dev, url):
    pdev.save(url, {"w": dev.shard(np.arange(3, dtype=np.int16)), "step": 7})
    memory = fsspec.filesystem("memory")
    data = memory.cat(url)
    flips = [data[:at] + bytes([byte ^ 1 << bit]) + data[at + 1 :] for at, byte in enumerate(data) for bit in range(8)]
    for damaged in [*(data[:length] for length in range(len(data))), data + b"\0", *flips]:
        memory.pipe(url, damaged)
        with pytest.raises(pdev.CheckpointError):
            pdev.load(url, dev)


ODD = [None, True, -1, 0, 1, 2**63, 10**40, 1.5, "", "w", "rows/0", "|O", "<f4", "|S0", "|V4", "MT19937", "SFC64"]
ODD += [[], [0], [0, 2**62], [-1], ["w", "rows/0"], [[]], {}, {"value": 1}, {"array": "w"}, {"tensor": []}]


def places_in(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places_in(node[key])


def test_fuzzed_headers_with_good_checksums_load_or_are_refused(dev, url):
    rng, memory, outcomes = random.Random(0), fsspec.filesystem("memory"), set()
    original = parts_of(FIXTURE.read_bytes())
    for _ in range(2000):
        header, manifest, body = copy.deepcopy(original)
        for _ in range(rng.randint(1, 2)):
            places = [*places_in(header), *places_in(manifest)]
            (node, key), (donor, other) = rng.choice(places), rng.choice(places)
            if rng.random() < 0.2:
                del node[key]
            else:
                node[key] = copy.deepcopy(rng.choice(ODD) if rng.random() < 0.7 else donor[other])
        memory.pipe(url, sealed(header, manifest, body))
        try:
            reader = pdev.CheckpointReader(url)
            assert {name: reader.read(name).shape for name in reader.shapes} == reader.shapes
            pdev.load(url, dev, reshard_axis=0)
            outcomes.add("loaded")
        except pdev.CheckpointError:
            outcomes.add("refused")
    assert outcomes == {"loaded", "refused"}


def test_fuzzed_bytes_are_refused(dev, url):
    rng, memory, data = random.Random(0), fsspec.filesystem("memory"), FIXTURE.read_bytes()
    for _ in range(500):
        start = rng.randrange(len(data))
        memory.pipe(url, data[:start] + rng.randbytes(rng.randint(4, 9)) + data[start + rng.randint(0, 9) :])
        with pytest.raises(pdev.CheckpointError):
            pdev.load(url, dev)


@pytest.mark.parametrize(
    "kind, spoil",
    [
        ("MT19937", lambda state: state["state"].update(pos=10**8)),
        ("Philox", lambda state: state.update(buffer_pos=-(10**8))),
        ("PCG64", lambda state: state["seed"].update(pool_size=10**9)),
        ("PCG64", lambda state: state["seed"].update(entropy=[1] * 2000)),
        ("PCG64", lambda state: state.update(bit_generator="seed")),
    ],
)
def test_a_generator_state_that_numpy_would_not_check_is_refused(dev, path, kind, spoil):
    pdev.save(path, np.random.Generator(getattr(np.random, kind)(0)))
    header, manifest, body = parts_of(path.read_bytes())
    spoil(manifest["tree"]["generator"])
    path.write_bytes(sealed(header, manifest, body))
    with pytest.raises(pdev.CheckpointError):
        pdev.load(path, dev)


def test_limits_on_reading(dev, path):
    pdev.save(path, np.ones(1, np.longdouble))
    header, manifest, body = parts_of(path.read_bytes())
    entry, entries = manifest["entries"]["value"], json.dumps(manifest["entries"])

    def of_depth(depth):
        return f'{{"entries":{entries},"tree":' + '{"list":[' * depth + '{"value":0}' + "]}" * depth + "}"

    for text, message in [
        (of_depth(101), "100 levels"),
        (of_depth(100_000), "RecursionError"),
        (manifest | {"entries": {"value": entry | {"shape": [10**18] * 100_000}}}, "100000 axes"),
        (manifest | {"entries": {"value": entry | {"precision": 7}}}, "long double"),
        (manifest | {"tree": {"list": [manifest["tree"]] * 2}}, "KeyError"),
    ]:
        path.write_bytes(sealed(header, text, body))
        with pytest.raises(pdev.CheckpointError, match=message):
            pdev.load(path, dev)


def test_the_header_limit_holds_both_ways(dev, path, monkeypatch):
    pdev.save(path, "x" * 2000)
    monkeypatch.setattr(checkpoint_file, "LARGEST_HEADER", 1000)
    with pytest.raises(ValueError, match="at most 1000 bytes"):
        pdev.save(path, "x" * 2000)
    with pytest.raises(pdev.CheckpointError, match="the limit is 1000"):
        pdev.load(path, dev)


def test_the_reader_reads_no_more_than_it_is_asked_for(dev, path, monkeypatch):
    pdev.save(path, {"large": np.zeros(100_000), "net": {"b": dev.shard(np.arange(3, dtype=np.int8))}})
    sizes = []

    class Counted(io.BytesIO):
        def read(self, size):
            sizes.append(size)
            return super().read(size)

        def readinto(self, buffer):
            sizes.append(len(buffer))
            return super().readinto(buffer)

    monkeypatch.setattr(checkpoint_tree, "open_file", lambda _: Counted(path.read_bytes()))
    reader = pdev.CheckpointReader(path)
    assert reader.shapes == {"large": (100_000,), "net/b/0": (2,), "net/b/1": (1,)}
    assert reader.dtypes == {"large": float, "net/b/0": np.int8, "net/b/1": np.int8}
    assert 0 < sum(sizes) < 2000
    sizes.clear()
    assert_array_equal(reader.read("net/b/0"), [0, 1])
    assert sizes == [2]
    with pytest.raises(KeyError, match="no entry 'net'"):
        reader.read("net")


def test_a_reader_notices_that_the_file_was_replaced(path):
    pdev.save(path, np.zeros(2))
    reader = pdev.CheckpointReader(path)
    pdev.save(path, np.ones(2))
    with pytest.raises(pdev.CheckpointError, match="new reader"):
        reader.read("value")


@posix_only
@pytest.mark.parametrize("is_killed", [True, False], ids=["killed", "disk full"])
def test_a_save_that_stops_half_way_leaves_the_previous_file(dev, path, is_killed):
    pdev.save(path, {"step": 1})
    # The kernel sends SIGXFSZ in the middle of the write. Python ignores it, and gets an error as from a full disk.
    result = run_script(f"""
        import resource, signal
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if {is_killed} else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))
        pdev.save({str(path)!r}, np.ones(100_000))
    """)
    if is_killed:
        assert result.returncode == -signal.SIGXFSZ
    else:
        assert "OSError" in result.stderr
        assert os.listdir(path.parent) == [path.name]
    assert pdev.load(path, dev) == {"step": 1}
