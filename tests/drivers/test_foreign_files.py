"""A file from another program is rejected with a message that says what it is."""

import gzip
import pickle
import sqlite3
import tarfile
import zipfile
from contextlib import closing
from pathlib import Path

import h5py
import numpy as np
import pytest
from c3d_files import build_c3d
from mcap.writer import Writer
from scipy.io import savemat

from vlip.drivers.formats import open_frames, open_named_arrays
from vlip.models.deployment.model_file import Model

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
SUFFIXES = (".npz", ".csv", ".c3d", ".mcap", ".h5", ".mat", ".vlip", ".unknown")


def write_zip(path, *member_names):
    with zipfile.ZipFile(path, "w") as archive:
        for name in member_names:
            archive.writestr(name, "{}")


def write_ros_1_mcap(path):
    with path.open("wb") as file:
        writer = Writer(file)
        writer.start(profile="ros1", library="libmcap 1.4.0")
        writer.add_message(writer.register_channel("/imu", "cdr", 0), 0, b"\0\1\0\0", 0)
        writer.finish()


def write_hdf5(path):
    with h5py.File(path, "w") as file:
        file["pressure"] = np.zeros(3)


def write_npy(path):
    with path.open("wb") as file:
        np.save(file, np.zeros(3))


def write_sqlite(path):
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("CREATE TABLE messages (id)")


def write_torch_checkpoint(path):
    torch = pytest.importorskip("torch")
    torch.save({"weight": torch.zeros(2)}, path)


WRITER_BY_DESCRIPTION = {
    "Excel workbook": lambda path: write_zip(path, "[Content_Types].xml", "xl/workbook.xml"),
    "Keras model": lambda path: write_zip(path, "metadata.json", "model.weights.h5"),
    "zip archive": lambda path: write_zip(path, "take.csv"),
    "PyTorch checkpoint": write_torch_checkpoint,
    "ONNX model": lambda path: path.write_bytes(
        Model.load(STORED_DIRECTORY / "model-2.vlip").graph
    ),
    "Python pickle": lambda path: path.write_bytes(pickle.dumps([1])),
    "single NumPy array": write_npy,
    "MCAP": write_ros_1_mcap,
    "HDF5 file": write_hdf5,
    "MATLAB file": lambda path: savemat(path, {"pressure": [1]}, appendmat=False),
    "SQLite database": write_sqlite,
    "gzip file": lambda path: path.write_bytes(gzip.compress(b"1,2\n")),
    "HTML": lambda path: path.write_text("<!DOCTYPE html>\n<p>Sign in</p>\n"),
    "Git LFS pointer": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
}


@pytest.mark.parametrize(
    "description",
    [
        pytest.param(name, marks=[pytest.mark.slow] if "PyTorch" in name else [])
        for name in WRITER_BY_DESCRIPTION
    ],
)
def test_foreign_file_is_named_under_every_suffix(tmp_path, description):
    WRITER_BY_DESCRIPTION[description](tmp_path / "original")
    for suffix in SUFFIXES:
        path = tmp_path / f"a{suffix}"
        path.write_bytes((tmp_path / "original").read_bytes())
        with pytest.raises(ValueError, match=rf"a\{suffix}.* is an? {description}"):
            Model.load(path) if suffix == ".vlip" else open_frames(path)


@pytest.mark.parametrize(
    ("filename", "description", "expected_detail"),
    [
        ("a.mcap", "MCAP", "ROS 1"),
        ("a.h5", "HDF5 file", "it holds pressure"),
        ("a.mat", "MATLAB file", "it holds pressure"),
    ],
)
def test_foreign_content_of_a_supported_format_is_described(
    tmp_path, filename, description, expected_detail
):
    WRITER_BY_DESCRIPTION[description](tmp_path / filename)
    with pytest.raises(ValueError, match=rf"from another program \({expected_detail}\)"):
        open_frames(tmp_path / filename)


def test_supported_file_with_the_wrong_suffix_is_named(tmp_path):
    (tmp_path / "a.npz").write_bytes((STORED_DIRECTORY / "model-2.vlip").read_bytes())
    with pytest.raises(ValueError, match="is a vlip model"):
        open_named_arrays(tmp_path / "a.npz")
    (tmp_path / "a.csv").write_bytes(build_c3d(np.ones((1, 1, 3)), [b"a"]))
    with pytest.raises(ValueError, match="is a C3D file"):
        open_named_arrays(tmp_path / "a.csv")


def test_gzipped_tar_archive_is_named(tmp_path):
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as archive:
        archive.addfile(tarfile.TarInfo("take.csv"))
    with pytest.raises(ValueError, match="is a tar archive"):
        open_named_arrays(tmp_path / "a.tar.gz")


@pytest.mark.parametrize("heading", ["PAR1", "PK", "MATLAB", "RIFF", "BZh", "xP", "version"])
def test_heading_that_resembles_a_signature_is_a_table(tmp_path, heading):
    (tmp_path / "a.csv").write_text(f"{heading},b\n1,2\n3,4\n")
    assert open_named_arrays(tmp_path / "a.csv", "targets")["targets"].tolist() == [[1, 2], [3, 4]]
