"""Every format gives back what was written to it, and a bad file gives one message that names it and the cause."""

import csv
import io
import json
import pickle
import struct
import zipfile

import h5py
import laspy
import numpy as np
import pandas as pd
import pypcd4
import pytest
import trimesh
from hypothesis import given, settings
from hypothesis import strategies as st

from refine3d.harness.clouds import shapes
from refine3d.harness.clouds.formats import SUFFIXES, read
from refine3d.harness.clouds.sampling import load_cloud
from refine3d.harness.errors import UserError

RANDOM = np.random.default_rng(0)
XYZ = RANDOM.integers(-4000, 4000, (60, 3)) / 8  # exact in float32 and in three decimals
RGB = RANDOM.integers(0, 256, (60, 3))
NORMALS = np.abs(XYZ) / np.linalg.norm(XYZ, axis=1, keepdims=True)
UTM = XYZ + np.array([665187.001, 5648349.002, 241.003])
BOX = trimesh.creation.box([1, 2, 3])


def rows(*columns, delimiter=" "):
    return "".join(delimiter.join(f"{value:.12g}" for value in row) + "\n" for row in np.column_stack(columns))


def encoded(content):
    return content.encode() if isinstance(content, str) else content


def saved(save, *args, **kwargs):
    save(file := io.BytesIO(), *args, **kwargs)
    return file.getvalue()


def ply(layout, points=XYZ, polygons=()):
    header = f"ply\nformat {layout} 1.0\ncomment café\nelement camera 1\nproperty double focus\n"
    header += f"element vertex {len(points)}\n" + "".join(f"property double {axis}\n" for axis in "xyz")
    header += "".join(f"property uchar {name}\n" for name in ("red", "green", "blue"))
    header += f"element face {len(polygons)}\nproperty list uchar int vertex_indices\nend_header\n"
    colors = RGB[: len(points)]
    if layout == "ascii":
        return (header + "1\n" + rows(points, colors) + "".join(rows([[len(p), *p]]) for p in polygons)).encode()
    order = ">" if "big" in layout else "<"
    vertices = [struct.pack(f"{order}3d3B", *xyz, *rgb) for xyz, rgb in zip(points, colors, strict=True)]
    faces = [struct.pack(f"{order}B{len(p)}i", len(p), *p) for p in polygons]
    return header.encode() + bytes(8) + b"".join(vertices + faces)


def pcd(encoding):
    packed = (RGB @ [65536, 256, 1]).astype(np.uint32)
    packed = packed if encoding == "ascii" else packed.view(np.float32)
    cloud = pypcd4.PointCloud.from_points([*XYZ.T, packed], ("x", "y", "z", "rgb"), [np.float32] * 3 + [packed.dtype])
    return saved(cloud.save, pypcd4.Encoding(encoding))


def las(compress, points=XYZ):
    data = laspy.create(point_format=2)
    data.header.scales, data.header.offsets = [0.001] * 3, points[0].round()
    data.x, data.y, data.z = points.T
    data.red, data.green, data.blue = RGB.T * 257
    return saved(data.write, do_compress=compress)


def hdf5(**arrays):
    with h5py.File(buffer := io.BytesIO(), "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, **(array if isinstance(array, dict) else {"data": array}))
    return buffer.getvalue()


def kitti(*columns):
    return np.column_stack(columns).astype("<f4").tobytes()


def glb(edit):
    data = BOX.export(file_type="glb")
    end = 20 + int.from_bytes(data[12:16], "little")
    edit(header := json.loads(data[20:end]))
    text = json.dumps(header).encode()
    return struct.pack("<4sIII4s", b"glTF", 2, 20 + len(text) + len(data) - end, len(text), b"JSON") + text + data[end:]


def area(shape):
    return trimesh.Trimesh(shape.points, shape.faces, process=False).area


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats")

    def load(name, content):
        (folder / name).write_bytes(encoded(content))
        return read(folder / name)

    return load


CLEAN, COMMAS = rows(XYZ), rows(XYZ, delimiter=",")
COLOURED = {
    "text.ply": ply("ascii"),
    "crlf.ply": ply("ascii").replace(b"\n", b" \r\n"),
    "little.ply": ply("binary_little_endian"),
    "big.PLY": ply("binary_big_endian"),
    "text.pcd": pcd("ascii"),
    "binary.pcd": pcd("binary"),
    "packed.pcd": pcd("binary_compressed"),
    "plain.las": las(False),
    "packed.laz": las(True),
    "six.npy": saved(np.save, np.hstack([XYZ, RGB / 255])),
    "fields.npy": saved(np.save, np.rec.fromarrays([*XYZ.T, *RGB.T], names="X,Y,Z,R,G,B")),
    "named.npz": saved(np.savez_compressed, normals=NORMALS, xyz=XYZ, rgb=RGB, notes=np.array({})),
    "named.h5": hdf5(**{"scan/points": XYZ, "scan/colors": RGB, "pose": np.eye(4)}),
    "scanobjectnn.bin": kitti([60]) + kitti(XYZ, NORMALS, RGB, RGB[:, :2]),
    "coloured.off": "COFF\n60 0 0\n" + rows(XYZ, RGB, RGB[:, 0]),
    "points.obj": "".join(f"v {row}\n" for row in rows(XYZ, RGB / 255).splitlines()),
    "points.glb": trimesh.PointCloud(XYZ, RGB).export(file_type="glb"),
    "bytes.xyz": rows(XYZ, RGB, NORMALS),
    "normals first.txt": rows(XYZ, NORMALS, RGB),
    "leica.pts": "60\n" + rows(XYZ, RGB[:, 0], RGB),
    "cloudcompare.asc": "//X Y Z Intensity R G B\n60\n" + rows(XYZ, RGB[:, 1], RGB),
    "shuffled.csv": "Blue,Z (m),Red,id,X (m),Green,Y (m)\n"
    + rows(RGB[:, 2], XYZ[:, 2], RGB[:, 0], range(60), XYZ[:, 0], RGB[:, 1], XYZ[:, 1], delimiter=","),
}
PLAIN = {
    "kitti.bin": kitti(XYZ, NORMALS[:, 0]),
    "nuscenes.pcd.bin": kitti(XYZ, RGB[:, :2]),
    "transposed.npy": saved(np.save, XYZ.T.astype(">f4")),
    "batch of one.npy": saved(np.save, XYZ[None]),
    "only.npz": saved(np.savez, XYZ, label=3),
    "axes.hdf5": hdf5(x=XYZ[:, 0], y=XYZ[:, 1], z=XYZ[:, 2]),
    "points.off": "OFF\n60 0 0\n" + CLEAN,
    "clean.xyz": CLEAN,
    "no last newline.xyz": CLEAN.strip(),
    "normals.txt": rows(XYZ, NORMALS, delimiter=","),
    "windows.csv": "\ufeffx,y,z\r\n" + COMMAS.replace("\n", "\r\n"),
    "bom.csv": "\ufeff" + COMMAS,
    "old mac.xyz": CLEAN.replace("\n", "\r"),
    "german.csv": "Rechts;Hoch;Höhe\n".encode("latin-1") + rows(XYZ, delimiter=";").replace(".", ",").encode(),
    "decimal commas.xyz": CLEAN.replace(".", ","),
    "quoted commas.csv": "".join('"' + row.replace(" ", '","') + '"\n' for row in CLEAN.replace(".", ",").splitlines()),
    "tabs.tsv": rows(XYZ, delimiter="\t"),
    "padded.xyz": "\n" + rows(XYZ, delimiter="   ").replace("\n", " \n \n  "),
    "trailing commas.csv": rows(XYZ, delimiter=", ").replace("\n", ",\n"),
    "comments.xyz": "# made 1 2 3\n// by us\n" + CLEAN.replace("\n", " # first\n% more\n", 1),
    "title.csv": "Scan 3 of 12 in 2024\n\nx,y,z\nm,m,m\n" + COMMAS,
    "numpy header.csv": "# z y x\n" + rows(XYZ[:, ::-1], delimiter=","),
    "survey.csv": "Point,Northing,Easting,Elevation\n" + rows(RGB[:, 0], XYZ[:, [1, 0, 2]], delimiter=","),
    "pandas.csv": pd.DataFrame(XYZ, columns=list("xyz")).assign(label="a chair, red").to_csv(),
    "pandas unnamed.csv": pd.DataFrame(XYZ).to_csv(),
    "pandas unnamed without index.csv": pd.DataFrame(XYZ).to_csv(index=False),
    "numbered.txt": rows(range(100, 700, 10), XYZ),
    "atoms.xyz": "60\nsome carbon\n" + "".join(f"C {row}\n" for row in CLEAN.splitlines()),
}
MESHES = {f"box.{kind}": BOX.export(file_type=kind) for kind in ("ply", "obj", "off", "stl", "glb")}
MESHES["text.stl"] = BOX.export(file_type="stl_ascii")
MESHES["text mesh.ply"] = BOX.export(file_type="ply", encoding="ascii")
MESHES["solid header.stl"] = b"solid" + MESHES["box.stl"][5:] + bytes(2)
MESHES["glued.off"] = MESHES["box.off"].replace("OFF\n", "OFF")
MESHES["bom.obj"] = "\ufeff" + MESHES["box.obj"].partition("\n")[2].replace(" ", "\t").replace("\n", "\r\n ")
FILES = COLOURED | PLAIN | MESHES


def test_public_files_have_the_manifests_counts(shared):
    with (shared / "formats/manifest.tsv").open() as file:
        entries = list(csv.DictReader(file, delimiter="\t"))
    assert entries
    for entry in entries:
        path = shared / "formats" / entry["file"]
        assert load_cloud(path, 1024).source_points == int(entry["vertices_or_points"]), path
        faces, expected = read(path).faces, int(entry["faces"] or 0) * (2 if "quad" in entry["quirk"] else 1)
        assert (0 if faces is None else len(faces)) == expected, path


def test_every_suffix_is_tested():
    assert {"." + name.rpartition(".")[2].lower() for name in FILES} == SUFFIXES


@pytest.mark.parametrize("name", COLOURED | PLAIN)
def test_points_and_colours_come_back(load, name):
    shape = load(name, FILES[name])
    assert (shape.points.dtype, shape.faces) == (np.float64, None)
    np.testing.assert_allclose(shape.points, XYZ, atol=1e-9)
    if name in COLOURED:
        np.testing.assert_allclose(shape.colors, RGB / 255, atol=1e-6)
    else:
        assert shape.colors is None


MAPS = {"map.ply": ply("ascii", UTM).replace(b"double", b"float"), "map.laz": las(True, UTM), "map.xyz": rows(UTM)}


@pytest.mark.parametrize("name", MAPS)
def test_map_coordinates_keep_their_millimetres(load, name):
    np.testing.assert_allclose(load(name, MAPS[name]).points, UTM, rtol=0, atol=1e-6)


def test_whole_millimetres_are_not_taken_for_row_numbers(load):
    np.testing.assert_array_equal(load("mm.xyz", rows(XYZ * 8, RGB)).points, XYZ * 8)
    np.testing.assert_array_equal(load("mm.xyz", rows(range(60), XYZ * 8)).points, XYZ * 8)


@pytest.mark.parametrize("hole", ["nan,nan,nan,9,9,9\n", ",,,9,9,9\n", "n/a,1,2,9,9,9\n"])
def test_rows_with_holes_stay_as_nan_even_at_the_top(load, hole):
    points = load("holes.csv", hole * 40 + rows(XYZ, RGB, delimiter=",")).points
    assert np.isnan(points[:40, 0]).all()
    np.testing.assert_array_equal(points[40:], XYZ)


@pytest.mark.parametrize("name", MESHES)
def test_a_mesh_comes_back(load, name):
    shape = load(name, MESHES[name])
    np.testing.assert_allclose(shape.points[shape.faces], BOX.triangles)
    assert shape.colors is None


HOUSE = np.array([[0, 0, 0], [2, 0, 0], [2, 2, 0], [1, 3, 0], [0, 2, 0]])
POLYGONS = [[0, 1, 2], [0, 1, 2, 4], [0, 1, 2, 3, 4]]
HOUSES = {
    "text.ply": ply("ascii", HOUSE, POLYGONS),
    "binary.ply": ply("binary_big_endian", HOUSE, POLYGONS),
    "house.off": "OFF\n5 3 0\n" + rows(HOUSE) + "3 0 1 2\n4 0 1 2 4\n5 0 1 2 3 4\n",
    "house.obj": "v 0 0 0\nv 2 0 0\nv 2 2 0\nvt 0 0\nf -3/1 -2/1 -1/1\nv 1 3 0\nv 0 2 0\n"
    "usemtl a\nf 1//1 2//1 3//1 5//1\nusemtl b\nf 1 2 3 \\\n4 5\n",
}


@pytest.mark.parametrize("name", HOUSES)
def test_mixed_polygons_become_triangles(load, name):
    shape = load(name, HOUSES[name])
    assert (len(shape.points), area(shape)) == (5, 2 + 4 + 5)


def test_a_scenes_nested_transforms_and_instances_are_applied(load):
    nodes = [{"scale": [2, 2, 2], "children": [1, 2]}, {"mesh": 0}, {"mesh": 0, "translation": [5, 0, 0]}]
    shape = load("scene.glb", glb(lambda header: header.update(nodes=nodes, scenes=[{"nodes": [0]}])))
    assert area(shape) == pytest.approx(2 * 4 * BOX.area)
    assert (shape.points[:, 0].min(), shape.points[:, 0].max(), shape.up) == (-1, 11, "y")


def test_materials_and_textures_are_not_opened(load, monkeypatch):
    opened = []
    monkeypatch.setattr(trimesh.resolvers.FilePathResolver, "get", lambda _, name: opened.append(name))
    textured = {"images": [{"uri": "skin.png"}], "textures": [{"source": 0}], "materials": [{}]}
    load("skin.obj", "mtllib skin.mtl\nusemtl skin\n" + MESHES["box.obj"])
    load("skin.glb", glb(lambda header: header.update(textured)))
    assert not opened


@pytest.mark.parametrize("save", [np.save, np.savez, lambda file, array: pickle.dump(array, file)])
@pytest.mark.parametrize("name", ["pickled.npy", "pickled.npz"])
def test_no_pickle_is_run(load, tmp_path, save, name):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    with pytest.raises(UserError):
        load(name, saved(save, np.full((40, 3), Trap())))
    assert not (tmp_path / "ran").exists()


def huge_npz():
    header = saved(np.lib.format.write_array_header_1_0, {"descr": "<f4", "fortran_order": False, "shape": (10**9, 3)})
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("points.npy", header)
    return buffer.getvalue()


BAD = {
    "empty.ply": (b"", "empty"),
    "model.fbx": (b"1", "unknown format"),
    "page.ply": ("<html>\nNot found\n</html>\n", "no end_header"),
    "page.obj": ("<html>\nNot found\n</html>\n", "no vertices"),
    "header.csv": ("x,y,z\n", "rows of three"),
    "utf16.csv": (COMMAS.encode("utf-16"), "UTF-16"),
    "word.xyz": (CLEAN + "1 oops 3\n", "'oops' in column 2"),
    "first word.xyz": ("1 oops 3\n" + CLEAN, "'oops' in column 2"),
    "ragged.csv": ("x,y,z\n" + COMMAS + "1,5,2,3\n", "line 62"),
    "cut.xyz": (CLEAN + "1.5 2", "truncated"),
    "commas twice.csv": ("x,y,z\n" + rows(XYZ + 0.01, delimiter=",").replace(".", ","), "does not fit 6 columns"),
    "groups.xyz": (CLEAN + "1,234 1 1\n", "mixes decimal marks"),
    "unnamed.csv": ("time,a,b,c\n" + rows(NORMALS[:, 0], XYZ, delimiter=","), "which columns are x, y and z"),
    "flat.csv": ("x,y,intensity\n" + COMMAS, "which columns are x, y and z"),
    "label.xyz": (rows(RGB[:, 0] % 3, XYZ), "may be x or a label"),
    "three.bin": (kitti(XYZ), "not rows of 4"),
    "batch.h5": (hdf5(data=np.ones((5, 60, 3)), label=np.ones((5, 1))), "many clouds"),
    "two.npz": (saved(np.savez, chair=XYZ, table=XYZ), r"chair \(60, 3\), table \(60, 3\)"),
    "embeddings.npy": (saved(np.save, np.ones((40, 512))), "not N rows of x, y, z"),
    "linked.h5": (hdf5(points={"shape": (9, 3), "dtype": "f4", "external": "other.raw"}), "another file"),
    "linked.glb": (glb(lambda header: header["buffers"][0].update(uri="other.bin")), "another file"),
    "draco.glb": (glb(lambda header: header.update(extensionsUsed=["KHR_draco_mesh_compression"])), "draco"),
    "short.obj": ("v 1 2\n" + MESHES["box.obj"], "'v 1 2' has fewer than three"),
    "records.las": (las(False)[:100] + struct.pack("<I", 10**6) + las(False)[104:], "truncated"),
    "stray.obj": (MESHES["box.obj"] + "f 1 2 99\n", "vertex that is not in the file"),
    "stray.ply": (ply("ascii", HOUSE, [[0, 1, 9]]), "vertex that is not in the file"),
    "huge.ply": (ply("ascii").replace(b"vertex 60", b"vertex 10000001"), "limit"),
    "huge.pcd": (pcd("binary_compressed").replace(b"POINTS 60", b"POINTS 10000001"), "limit"),
    "huge.laz": (las(True)[:107] + struct.pack("<I", 10**9) + las(True)[111:], "limit"),
    "huge.off": ("OFF\n10000001 0 0\n", "limit"),
    "huge.npz": (huge_npz(), "limit"),
    "huge.h5": (hdf5(points={"shape": (10**9, 3), "dtype": "f4", "compression": "gzip"}), "limit"),
    "huge.glb": (glb(lambda header: header["accessors"].append({"count": 10**9})), "limit"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_named_with_the_cause(load, name):
    content, cause = BAD[name]
    with pytest.raises(UserError, match=f"{name}: .*{cause}"):
        load(name, content)


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    with pytest.raises(UserError, match=r"gone\.ply: No such file"):
        read(tmp_path / "gone.ply")
    with pytest.raises(UserError, match="not a file"):
        read(tmp_path)


@pytest.mark.parametrize("limit", ["MAX_POINTS", "MAX_BYTES"])
@pytest.mark.parametrize("name", ["clean.xyz", "kitti.bin", "six.npy", "points.obj", "box.stl"])
def test_the_limits_hold_without_a_header(load, monkeypatch, limit, name):
    monkeypatch.setattr(shapes, limit, 30)
    with pytest.raises(UserError, match="over the limit"):
        load(name, FILES[name])


COUNTED = [name for name in FILES if not name.endswith(("xyz", "txt", "csv", "tsv", "obj", "bin"))]


@pytest.mark.parametrize("name", COUNTED)
def test_a_truncated_file_is_refused_wherever_it_was_cut(load, name):
    content = encoded(FILES[name])
    whole_lines = content[:-12].rfind(b"\n") + 1
    for cut in [*np.linspace(len(content) // 8, len(content) - 12, 12, dtype=int), whole_lines]:
        with pytest.raises(UserError, match=name):
            load(name, content[:cut])


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(name=st.sampled_from(list(FILES)), place=st.integers(0, 999), damage=st.binary(min_size=1, max_size=4))
def test_damage_gives_a_shape_or_one_line_and_nothing_else(load, name, place, damage):
    content = bytearray(encoded(FILES[name]))
    start = len(content) * place // 1000
    content[start : start + len(damage)] = damage
    try:
        assert load(name, bytes(content)).points.shape[1] == 3
    except UserError as error:
        assert name in str(error)
        assert "\n" not in str(error)
