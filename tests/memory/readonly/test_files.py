"""Private mappings of files: their cost, and files that differ from their arrays."""

import contextlib
import ctypes
import mmap
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.memory.readonly.conftest import SIZE, frozen, is_mapped
from tests.platforms import needs_kernel_mappings, needs_linux, needs_truncation
from torchferry import _memory, to_torch
from torchferry._errors import Refusal
from torchferry._memory.system import linux, mappings, regions


@pytest.fixture
def kernel(monkeypatch):
    """Leave copy on write to the kernel."""
    monkeypatch.setenv("TORCHFERRY_DISABLE", "write-hook")


@pytest.fixture
def raw(tmp_path, values):
    values.tofile(tmp_path / "raw values")
    return tmp_path / "raw values"


def mapped(path, **options):
    with open(path, "r+b") as file:
        return mmap.mmap(file.fileno(), 0, **options)


def descriptors_of(path):
    names = {}
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            names[int(link.name)] = link.readlink()
    return [descriptor for descriptor, name in names.items() if name == path]


def without_descriptor(path):
    """A mapping of `path` whose owner has closed the file."""
    array = np.memmap(path, np.float32, "r")
    (descriptor,) = descriptors_of(path)
    with open(os.devnull) as null:
        os.dup2(null.fileno(), descriptor)
    return array


def anonymous_kilobytes(address):
    start = regions.region_at(address).start
    smaps = Path("/proc/self/smaps").read_text().partition(f"\n{start:08x}-")[2]
    return int(smaps.partition("Anonymous:")[2].split()[0])


@needs_linux
def test_only_the_pages_written_are_copied(path):
    tensor = to_torch(np.load(path, mmap_mode="r"))
    assert tensor.max() == SIZE
    assert anonymous_kilobytes(tensor.data_ptr()) == 0
    tensor[0] = tensor[-1] = 0
    assert anonymous_kilobytes(tensor.data_ptr()) == 2 * mmap.PAGESIZE // 1024


@needs_kernel_mappings
def test_a_file_larger_than_memory_can_be_written_to(kernel, tmp_path):
    if Path("/proc/sys/vm/overcommit_memory").read_text().strip() == "2":
        pytest.skip("strict overcommit counts every private mapping in full")
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(4 * os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE)
    source = np.memmap(tmp_path / "huge", np.uint8, "r")
    (tmp_path / "huge").unlink()
    tensor = to_torch(source, copy=False)
    tensor[-1] = 7
    assert (tensor[-2:].tolist(), source[-2:].tolist()) == ([0, 7], [0, 0])


def from_offset(path, offset):
    with open(path, "rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, offset=offset)
    return np.frombuffer(memory, np.float32)


PARTS = {
    "all": lambda path: (np.memmap(path, np.float32, "r"), 0),
    "a slice": lambda path: (np.memmap(path, np.float32, "r")[70_001:], 70_001),
    "the start": lambda path: (np.memmap(path, np.float32, "r", shape=100_000), 0),
    "an offset": lambda path: (np.memmap(path, np.float32, "r", 4 * 70_001, 100_000), 70_001),
    "mmap": lambda path: (from_offset(path, 1 << 17), 1 << 15),
}


@pytest.mark.parametrize("part", PARTS.values(), ids=PARTS)
def test_any_part_of_a_file_is_shared_copy_on_write(kernel, tmp_path, values, part):
    path = tmp_path / "données 数据.bin"
    values.tofile(path)
    source, first = part(path)
    expected = values[first : first + len(source)]
    tensor = to_torch(source)
    assert np.array_equal(tensor.neg_(), -expected)
    assert np.array_equal(source, expected) and np.array_equal(np.fromfile(path, "f4"), values)
    assert is_mapped(tensor.data_ptr(), path)


def replace(path):
    np.zeros(SIZE, np.float32).tofile(path.with_name("new"))
    path.with_name("new").replace(path)


def rename_and_refill(path):
    path.rename(path.with_name("old"))
    np.zeros(SIZE, np.float32).tofile(path)


def replace_under_the_deleted_name(path):
    path.unlink()
    np.zeros(SIZE, np.float32).tofile(f"{path} (deleted)")


@needs_linux
@pytest.mark.parametrize("change", [Path.unlink, replace, rename_and_refill])
def test_an_open_file_is_shared_whatever_became_of_its_name(kernel, raw, values, change):
    source = np.memmap(raw, np.float32, "r", offset=5000)
    change(raw)
    assert np.array_equal(to_torch(source[9:], copy=False).numpy(), values[1259:])


@needs_linux
def test_a_closed_file_is_found_by_its_present_name(kernel, raw, values):
    source = without_descriptor(raw)
    rename_and_refill(raw)
    assert np.array_equal(to_torch(source, copy=False).numpy(), values)


@needs_linux
@pytest.mark.parametrize("change", [Path.unlink, replace, replace_under_the_deleted_name])
def test_a_file_that_is_gone_is_copied(kernel, raw, values, change):
    source = without_descriptor(raw)
    change(raw)
    assert np.array_equal(to_torch(source).numpy(), values)
    with pytest.raises(ValueError, match="deleted or replaced"):
        to_torch(source, copy=False)


@needs_truncation
def test_a_truncated_file_raises_where_reading_it_would_crash(kernel, raw):
    source = np.memmap(raw, np.float32, "r")
    os.truncate(raw, 100)
    with pytest.raises(ValueError, match=r'\["a"\] ends at byte 2097152 .* cut to 100 bytes'):
        to_torch({"a": source})


@pytest.mark.parametrize("protect", [False, pytest.param(True, marks=needs_linux)])
def test_changes_to_a_private_mapping_are_not_lost(kernel, raw, values, protect):
    array = np.frombuffer(mapped(raw, access=mmap.ACCESS_COPY), np.float32)
    array[-1] = values[-1] = -1
    if protect:
        where = ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.nbytes)
        assert ctypes.CDLL(None).mprotect(*where, mmap.PROT_READ) == 0
    assert np.array_equal(to_torch(frozen(array)).numpy(), values)
    with pytest.raises(ValueError, match="may differ from its file"):
        to_torch(frozen(array), copy=False)


@needs_linux
def test_an_unchanged_private_mapping_is_shared(kernel, raw, values):
    source = np.frombuffer(mapped(raw, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ), np.float32)
    assert source.max() == SIZE
    assert np.array_equal(to_torch(source, copy=False).numpy(), values)


def test_unflushed_changes_to_a_shared_mapping_are_seen(kernel, raw):
    array = np.frombuffer(mapped(raw), np.float32)
    array[0] = -1
    tensor = to_torch(frozen(array), copy=False)
    tensor[1] = -2
    assert (tensor[:2].tolist(), array[:2].tolist()) == ([-1, -2], [-1, 2])


@needs_linux
def test_a_mapping_split_by_madvise_is_shared(kernel, raw, values):
    memory = mapped(raw, access=mmap.ACCESS_READ)
    memory.madvise(mmap.MADV_RANDOM, mmap.PAGESIZE, mmap.PAGESIZE)
    assert np.array_equal(to_torch(np.frombuffer(memory, np.float32), copy=False).numpy(), values)


@needs_linux
@pytest.mark.parametrize("disable", ["write-hook", ""])
def test_a_shared_memory_segment_is_shared(values, monkeypatch, disable):
    monkeypatch.setenv("TORCHFERRY_DISABLE", disable)
    with open(linux.anonymous_file("segment"), "r+b", buffering=0) as file:
        file.write(values.tobytes())
        source = frozen(np.frombuffer(mmap.mmap(file.fileno(), 0), np.float32))
    assert np.array_equal(to_torch(source, copy=False).neg_().numpy(), -values)
    assert np.array_equal(source, values)


@needs_linux
@pytest.mark.parametrize("load", [without_descriptor, lambda p: np.memmap(p, np.float32, "r")])
def test_no_descriptor_or_mapping_is_left_behind(kernel, raw, load):
    source = load(raw)
    descriptors = descriptors_of(raw)
    tensors = [to_torch(source, copy=False) for _ in range(50)]
    assert descriptors_of(raw) == descriptors
    assert Path("/proc/self/maps").read_text().count(str(raw)) == 51
    del tensors
    assert Path("/proc/self/maps").read_text().count(str(raw)) == 1


def test_mappings_are_rationed(kernel, path, values, monkeypatch):
    source = np.load(path, mmap_mode="r")
    monkeypatch.setattr(mappings, "MAX_MAPPINGS", 0)
    assert np.array_equal(to_torch(source).numpy(), values)
    with pytest.raises(ValueError, match="hold a mapping already"):
        to_torch(source, copy=False)


@needs_linux
def test_a_lock_on_the_file_is_kept(kernel, raw):
    import fcntl

    source = np.memmap(raw, np.float32, "r")
    with open(raw, "r+b") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        to_torch(source, copy=False)
        assert "POSIX" in Path(f"/proc/self/fdinfo/{file.fileno()}").read_text()


@needs_linux
@pytest.mark.parametrize("access", [mmap.ACCESS_READ, mmap.ACCESS_WRITE, mmap.ACCESS_COPY])
def test_an_old_kernel_gives_the_same_region(raw, access):
    array = np.frombuffer(mapped(raw, access=access, offset=mmap.PAGESIZE), np.uint8)
    region = regions.Region(*linux.listed_region(array.ctypes.data + 5))
    assert region == regions.region_at(array.ctypes.data + 5)
    assert (region.start, region.offset) == (array.ctypes.data, mmap.PAGESIZE)
    assert (region.inode, region.path()) == (raw.stat().st_ino, str(raw))


@needs_linux
@pytest.mark.parametrize("is_written", [False, True])
def test_old_and_new_kernels_find_a_written_page(raw, is_written):
    array = np.frombuffer(mapped(raw, access=mmap.ACCESS_COPY), np.uint8)
    assert array.any()  # brings the file's own pages in
    if is_written:
        array[-1] += 1
    first = array.ctypes.data // mmap.PAGESIZE
    pages = range(first, first + array.size // mmap.PAGESIZE)
    assert linux.has_private_pages(array.ctypes.data, array.size) is is_written
    assert linux.lists_private_pages(pages) is is_written


@needs_kernel_mappings
@pytest.mark.parametrize("order", ["as opened", "afterwards", "shuffled"])
def test_work_is_linear_in_the_number_of_live_maps(kernel, tmp_path, order):
    import resource

    count = min(400, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
    for index in range(count):
        np.full(4, index, np.int32).tofile(tmp_path / str(index))
    indices = np.random.default_rng(0).permutation(count) if order == "shuffled" else range(count)
    maps = (np.memmap(tmp_path / str(index), np.int32, "r") for index in range(count))
    if order != "as opened":
        maps = map(list(maps).__getitem__, indices)
    calls = []
    sys.setprofile(lambda frame, event, function: function is os.stat and calls.append(event))
    try:
        tensors = [to_torch(source, copy=False) for source in maps]
    finally:
        sys.setprofile(None)
    assert [int(tensor[0]) for tensor in tensors] == list(indices)
    assert count <= calls.count("c_call") < 40 * count


@pytest.mark.parametrize("disable", ["", "write-hook", "file-map"])
@pytest.mark.parametrize("size", [10, SIZE // 8, SIZE])
def test_closing_a_map_is_refused_or_harmless(raw, values, size, disable, monkeypatch):
    _memory.mechanisms()
    monkeypatch.setenv("TORCHFERRY_DISABLE", disable)
    source = np.memmap(raw, np.float32, "r", shape=size)
    tensor = to_torch(source)
    with contextlib.suppress(BufferError):
        source.base.close()
    assert torch.equal(tensor, torch.tensor(values[:size]))
    del tensor
    source.base.close()


def test_a_writable_map_cannot_be_closed_under_its_tensor(raw, values):
    source = np.memmap(raw, np.float32, "r+", offset=8)
    view = to_torch(source[::3]).numpy()
    with pytest.raises(BufferError):
        source.base.close()
    view[0] = values[2] = -1
    assert np.array_equal(view, values[2::3])
    assert source[0] == -1


def arrow_map(path):
    with pytest.importorskip("pyarrow").memory_map(str(path)) as file:
        return np.frombuffer(file.read_buffer(), np.float32)


MAPS = {
    "memmap": lambda path: np.memmap(path, np.float32, "r"),
    "writable": lambda path: np.memmap(path, np.float32, "r+"),
    "private": lambda path: np.memmap(path, np.float32, "c"),
    "buffer": lambda path: np.frombuffer(mapped(path), np.float32),
    "windows": lambda path: np.lib.stride_tricks.sliding_window_view(MAPS["memmap"](path), 1),
    "arrow": arrow_map,
}


@needs_truncation
@pytest.mark.parametrize("length", [0, 8192])
@pytest.mark.parametrize("load", MAPS.values(), ids=MAPS)
def test_only_what_was_cut_from_a_file_is_refused(raw, load, length):
    source = load(raw)
    _memory.check_source(source)
    os.truncate(raw, length)
    _memory.check_source(source[: length // 4])
    for part in (source, source[::-1], source[: length // 4 + 1], source[-1:]):
        with pytest.raises(Refusal, match="has been cut"):
            _memory.check_source(part)


@needs_truncation
def test_a_cut_within_a_page_is_refused(raw):
    source = np.memmap(raw, np.float32, "r", offset=70_000, shape=10)
    os.truncate(raw, 70_039)
    _memory.check_source(source[:9])
    with pytest.raises(Refusal, match="ends at byte 70040 .* cut to 70039 bytes"):
        _memory.check_source(source)


@needs_truncation
def test_any_posix_system_tells_which_pages_were_cut(raw):
    source = np.memmap(raw, np.uint8, "r")
    os.truncate(raw, mmap.PAGESIZE)
    end = source.ctypes.data + mmap.PAGESIZE
    assert [regions.kernel_cannot_read(address) for address in (end - 1, end)] == [False, True]


def test_a_closed_map_is_refused(raw):
    source = np.memmap(raw, np.float32, "r")
    part = np.asarray(source[3:])
    source.base.close()
    with pytest.raises(Refusal, match="was closed"):
        _memory.check_source(part)


def test_a_closed_map_is_refused_where_another_library_hides_it(raw):
    os.truncate(raw, 1 << 30)  # New mappings fill the gap from an end, and never reach the column.
    source = np.memmap(raw, np.float32, "r")
    column = pytest.importorskip("pyarrow").array(source[1 << 27 :][:100])
    source.base.close()
    with pytest.raises(ValueError, match="was closed"):
        to_torch(column)


def test_a_map_without_a_file_is_accepted():
    source = np.frombuffer(mmap.mmap(-1, 1 << 17), np.uint8)
    assert not to_torch(frozen(source)).any()
