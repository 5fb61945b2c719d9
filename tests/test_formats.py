"""Every format gives back what was written to it, and a bad file gives one message that names it and the cause."""

import base64
import csv
import io
import json
import pickle
import struct
import tempfile
from pathlib import Path

import h5py
import laspy
import numpy as np
import pandas as pd
import pye57
import pypcd4
import pytest
import trimesh
from hypothesis import given, settings
from hypothesis import strategies as st

from refine3d.harness.clouds import Handling, prepare, shapes, worker
from refine3d.harness.clouds.formats import SUFFIXES, from_array, read
from refine3d.harness.clouds.sampling import TURNS, upright
from refine3d.harness.errors import UserError

RANDOM = np.random.default_rng(0)
XYZ = RANDOM.integers(-4000, 4000, (60, 3)) / 8  # exact in float32 and in three decimals
RGB = RANDOM.integers(0, 256, (60, 3))
NORMALS = np.abs(XYZ) / np.linalg.norm(XYZ, axis=1, keepdims=True)
UTM = XYZ + np.array([665187.001, 5648349.002, 241.003])
BOX = trimesh.creation.box([1, 2, 3])
HULL = trimesh.creation.box([4, 4, 4])
CORNERS = BOX.triangles.reshape(-1, 3)
MILLIMETRES = (XYZ * 8).astype(int)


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


def gltf(points, uri=None, mode=4, sparse=False, **changes):
    """Unindexed points, which are zeros but for a sparse accessor if there is one."""
    data = kitti(points) + np.arange(len(points), dtype="<u4").tobytes()
    middle = 12 * len(points)
    views = [{"buffer": 0, "byteLength": middle}, {"buffer": 0, "byteOffset": middle, "byteLength": middle // 3}]
    accessor = {"componentType": 5126, "count": len(points), "type": "VEC3"}
    moved = {"count": len(points), "indices": {"bufferView": 1, "componentType": 5125}, "values": {"bufferView": 0}}
    uri = uri or "data:application/octet-stream;base64," + base64.b64encode(data).decode()
    header = {
        "asset": {"version": "2.0"},
        "scene": 0,
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0}],
        "meshes": [{"primitives": [{"attributes": {"POSITION": 0}, "mode": mode}]}],
        "accessors": [accessor | ({"sparse": moved} if sparse else {"bufferView": 0})],
        "bufferViews": views,
        "buffers": [{"byteLength": len(data), "uri": uri}],
    }
    return json.dumps(header | changes)


def collada(points, up="Y_UP", primitive="triangles", beside=""):
    return f"""<?xml version="1.0"?><COLLADA version="1.4.1"><asset><up_axis>{up}</up_axis></asset>
    <library_geometries><geometry id="g"><mesh>
    <source id="s"><float_array id="a" count="{points.size}">{rows(points)}</float_array>
    <technique_common><accessor source="#a" count="{len(points)}" stride="3">
    <param name="X" type="float"/><param name="Y" type="float"/><param name="Z" type="float"/>
    </accessor></technique_common></source>
    <vertices id="v"><input semantic="POSITION" source="#s"/></vertices>
    <{primitive} count="{len(points) // (2 if primitive == "lines" else 3)}">
    <input semantic="VERTEX" source="#v" offset="0"/><p>{rows(range(len(points)))}</p></{primitive}>{beside}
    </mesh></geometry></library_geometries>
    <library_visual_scenes><visual_scene id="w"><node><instance_geometry url="#g"/></node></visual_scene>
    </library_visual_scenes><scene><instance_visual_scene url="#w"/></scene></COLLADA>"""


class Id(int):
    """What binary FBX stores in 64 bits."""


def fbx_text(name, values, *children):
    """A record is a name, its values, and the records within it."""
    if values and isinstance(array := values[0], np.ndarray):
        return f"{name}: *{array.size} {{\na: {rows([array.ravel()], delimiter=',')}}}\n"
    inner = " {\n" + "".join(fbx_text(*child) for child in children) + "}" if children else ""
    return f"{name}: {', '.join(map(json.dumps, values))}{inner}\n"


def fbx_value(value):
    if isinstance(value, np.ndarray):
        code, data = (b"d", value.astype("<f8")) if value.dtype.kind == "f" else (b"i", value.astype("<i4"))
        return code + struct.pack("<3I", data.size, 0, data.nbytes) + data.tobytes()
    if isinstance(value, str):
        text = "\0\1".join(value.split("::")[::-1]).encode()
        return b"S" + struct.pack("<I", len(text)) + text
    code, kind = (b"D", "<d") if isinstance(value, float) else (b"L", "<q") if type(value) is Id else (b"I", "<i")
    return code + struct.pack(kind, value)


def fbx_binary(records, start=27):
    data = b""
    for name, values, *children in records:
        packed = b"".join(map(fbx_value, values))
        inner = fbx_binary(children, start + len(data) + 13 + len(name) + len(packed)) if children else b""
        rest = name.encode() + packed + inner
        data += struct.pack("<3IB", start + len(data) + 13 + len(rest), len(values), len(packed), len(name)) + rest
    return data + bytes(13)


def fbx(*parts, binary=False, version=7400, nested=False, **axes):
    """Each part is a name, a mesh (or a polyline's points, or None), and its properties."""
    objects, links = [], []
    for number, (name, mesh, *properties) in enumerate(parts):
        model, geometry = Id(100 + number), Id(200 + number)
        listed = "Properties70", [], *[("P", values) for values in [["Size", "double", "Number", "", 1.0], *properties]]
        objects.append(("Model", [model, f"Model::{name}", "Null" if mesh is None else "Mesh"], listed))
        links.append(("C", ["OO", model, Id(model - 1 if nested and number > 1 else 0)]))
        if isinstance(mesh, np.ndarray):
            line = ("Points", [mesh]), ("PointsIndex", [np.array([0, 1, ~2])])
            objects.append(("Geometry", [geometry, "Geometry::", "Line"], *line))
        elif mesh is not None:
            corners = np.column_stack([mesh.faces[:, :2], ~mesh.faces[:, 2]])  # a negative index ends a polygon
            surface = ("Vertices", [np.array(mesh.vertices)]), ("PolygonVertexIndex", [np.array(corners)])
            objects.append(("Geometry", [geometry, "Geometry::", "Mesh"], *surface))
        links += [] if mesh is None else [("C", ["OO", geometry, model])]
    settings = "Properties70", [], *[("P", [name, "int", "Integer", "", value]) for name, value in axes.items()]
    records = [("FBXHeaderExtension", [], ("FBXVersion", [version]))] + [("GlobalSettings", [], settings)] * bool(axes)
    records += [("Objects", [], *objects), ("Connections", [], *links)]
    if not binary:
        return "".join(fbx_text(*record) for record in records)
    return b"Kaydara FBX Binary  \0\x1a\0" + struct.pack("<I", version) + fbx_binary(records)


def e57(*scans):
    with tempfile.TemporaryDirectory() as folder:
        with pye57.E57(path := f"{folder}/scan.e57", "w") as file:
            for fields, pose in scans:
                file.write_scan_raw(fields, **pose)
        return Path(path).read_bytes()


def scan(points, **fields):
    return {f"cartesian{axis}": column.copy() for axis, column in zip("XYZ", points.T, strict=True)} | fields


def float_ply(**columns):
    header = "ply\nformat binary_little_endian 1.0\nelement vertex 60\n"
    header += "".join(f"property float {name}\n" for name in columns)
    return f"{header}end_header\n".encode() + kitti(*columns.values())


def listed_ply(layout, points=XYZ):
    """Lists of unequal length, two of them padding with one name, before and among the wanted properties."""
    kinds = ["list uchar int views", "double x", "double y", "double z", "list uint uchar _", "uchar red"]
    kinds += ["uchar green", "uchar blue", "list uint uchar _"]
    header = f"ply\nformat {layout} 1.0\nelement vertex 60\n" + "".join(f"property {kind}\n" for kind in kinds)
    body = b""
    for i, (xyz, rgb) in enumerate(zip(points, RGB, strict=True)):
        row = [i % 4, *range(i % 4), *xyz, 1, 0, *rgb, 2, 0, 0]
        order = ">" if "big" in layout else "<"
        body += rows([row]).encode() if layout == "ascii" else struct.pack(f"{order}B{i % 4}i3dIB3BI2B", *row)
    return f"{header}end_header\n".encode() + body


def scene_glb(**parts):
    scene = trimesh.Scene()
    for name, mesh in parts.items():
        scene.add_geometry(mesh, node_name=name)
    return scene.export(file_type="glb")


def named(names, delimiter=","):
    return "".join(f"{name}{delimiter}{rows([xyz], delimiter=delimiter)}" for name, xyz in zip(names, XYZ, strict=True))


def area(shape):
    return trimesh.Trimesh(shape.points, shape.faces, process=False).area


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats")

    def load(name, content):
        (folder / name).write_bytes(encoded(content))
        return read(folder / name)

    return load


@pytest.fixture
def in_process(monkeypatch):
    """Runs the readers here, where a test's patches apply."""
    monkeypatch.setattr(worker, "call", lambda function, *arguments: function(*arguments))


CLEAN, COMMAS = rows(XYZ), rows(XYZ, delimiter=",")
FRAME = pd.DataFrame(XYZ, columns=list("xyz"))
LASERS, STAMPS = RGB[:, 1] % 8, np.sort(RANDOM.integers(0, 40, 60))
SWEEP = "".join(f"12:00:01.{i:02},{row}\n" for i, row in enumerate(rows(RGB[:, 0], LASERS, XYZ, delimiter=",").split()))
COLOURED = {
    "text.ply": ply("ascii"),
    "crlf.ply": ply("ascii").replace(b"\n", b" \r\n"),
    "little.ply": ply("binary_little_endian"),
    "big.PLY": ply("binary_big_endian"),
    "lists.ply": listed_ply("binary_little_endian"),
    "big lists.ply": listed_ply("binary_big_endian"),
    "text lists.ply": listed_ply("ascii"),
    "coloured.e57": e57((scan(XYZ, colorRed=RGB[:, 0], colorGreen=RGB[:, 1], colorBlue=RGB[:, 2]), {})),
    "open3d.xyzrgb": rows(XYZ, RGB / 255),
    "markers.glb": trimesh.Scene([trimesh.PointCloud(XYZ, RGB), *[BOX] * 9]).export(file_type="glb"),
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
    "points.gltf": gltf(XYZ, mode=0),
    "labelled.npz": saved(np.savez, points=XYZ, labels=RGB[:, 0] % 2, valid=np.ones(60, bool), num_points=60),
    "padded.pcd": b"FIELDS x y z _ _ i\nSIZE 4 4 4 1 1 4\nTYPE F F F U U F\nCOUNT 1 1 1 4 0 1\nWIDTH 60\nPOINTS 60\n"
    + b"DATA binary\n"
    + kitti(XYZ, RGB[:, :2]),
    "open3d.xyzn": rows(XYZ, NORMALS / 2),
    "hashes.csv": "name,x,y,z\n# a comment\n" + named(f"#{i}" if i % 2 else f"P{i}" for i in range(60)),
    "only hashes.txt": "# a comment\n" + named((f"#{i}" for i in range(60)), " "),
    "hashes among numbers.csv": "#,x,y,z\n" + named(f"# {i}" if i % 9 == 0 else i for i in range(60)),
    "hashes last.csv": pd.DataFrame(XYZ, columns=list("xyz")).assign(tag="#a, b").to_csv(index=False),
    "glued comment.xyz": CLEAN.replace("\n", "#first\n", 1),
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
    "pandas spaces.txt": FRAME.to_csv(sep=" "),
    "pandas spaces shuffled.txt": FRAME.set_index(RANDOM.permutation(600)[:60]).assign(i=RGB[:, 0]).to_csv(sep=" "),
    "pandas printed.txt": FRAME.to_string(),
    "pandas no index label.csv": FRAME.to_csv(index_label=False),
    "r.txt": '"z" "y" "x"\n' + "".join(f'"p{i}" {rows([xyz[::-1]])}' for i, xyz in enumerate(XYZ)),
    "timed.csv": "t,intensity,laser,x,y,z\n" + SWEEP,
    "pandas unnamed.csv": pd.DataFrame(XYZ).to_csv(),
    "pandas unnamed without index.csv": pd.DataFrame(XYZ).to_csv(index=False),
    "totals.csv": "name,x,y,z\n" + named(f"P{i}" for i in range(60)) + "Total,9,9,9\nAverage,1,1,1\n\n",
    "numbered.txt": rows(range(100, 700, 10), XYZ),
    "atoms.xyz": "60\nsome carbon\n" + "".join(f"C {row}\n" for row in CLEAN.splitlines()),
}
MESHES = {f"box.{kind}": BOX.export(file_type=kind) for kind in ("ply", "obj", "off", "stl", "glb")}
MESHES["text.stl"] = BOX.export(file_type="stl_ascii")
MESHES["text mesh.ply"] = BOX.export(file_type="ply", encoding="ascii")
MESHES["solid header.stl"] = b"solid" + MESHES["box.stl"][5:] + bytes(2)
MESHES["glued.off"] = MESHES["box.off"].replace("OFF\n", "OFF")
MESHES["bom.obj"] = "\ufeff" + MESHES["box.obj"].partition("\n")[2].replace(" ", "\t").replace("\n", "\r\n ")
MESHES["no ending.stl"] = MESHES["text.stl"].partition("endsolid")[0]
MESHES["loose ending.stl"] = MESHES["text.stl"].upper().replace("ENDSOLID", "END SOLID") + "\n" * 2000
MESHES["edges.obj"] = MESHES["box.obj"] + "l 1 2\np 3\nf 1 2\n"
MESHES["box.gltf"] = gltf(CORNERS)
MESHES["sparse.gltf"] = gltf(CORNERS, sparse=True)
MESHES["marked.glb"] = trimesh.Scene([BOX, trimesh.PointCloud(XYZ[:12])]).export(file_type="glb")
MESHES["box.dae"] = collada(CORNERS)
MESHES["z up.dae"] = collada(CORNERS[:, [0, 2, 1]] * [1, -1, 1], "Z_UP")
EDGE = '<{0} count="1"><input semantic="VERTEX" source="#v" offset="0"/><p>0 1</p></{0}>'
MESHES["edges.dae"] = collada(CORNERS, beside=EDGE.format("lines") + '<lines count="0"/>' + EDGE.format("linestrips"))
MESHES["box.fbx"] = fbx(("box", BOX))
MESHES["binary.fbx"] = fbx(("box", BOX), binary=True)
MESHES["spline.fbx"] = fbx(("box", BOX), ("spline", XYZ[:3]), binary=True)
MESHES["collider.glb"] = scene_glb(crate=BOX, UCX_crate_01=HULL, **{"crate-colonly": HULL, "Collider.001": HULL})
SHELL = "v 9 0 0\nv 0 9 0\nv 0 0 9\nf -1 -2 -3\n"
MESHES["collider.obj"] = (
    "o crate\n" + MESHES["box.obj"] + f"o UCX_crate\ng default\n{SHELL}o lid\ng lid_collision \n{SHELL}"
)
MESHES["only a collider.obj"] = "g link_collision\n" + MESHES["box.obj"]
MESHES["only a collider.glb"] = scene_glb(link_collision=BOX)
FILES = COLOURED | PLAIN | MESHES


def test_a_wide_image_of_points_with_holes_is_one_cloud():
    up, around = np.mgrid[0:0.3:16j, 0:6:1024j]
    sweep = np.stack([np.cos(around), np.sin(around), up], axis=2)
    sweep[3:6, 100:200] = np.nan
    assert np.isfinite(from_array(sweep).points).all(axis=1).sum() == 16 * 1024 - 300


def test_a_depth_image_is_one_cloud_with_zeros_for_no_reading(load):
    down, across = np.mgrid[0:1:24j, 0:1:32j]
    image, colors = np.stack([across, down, 2 + across * down], axis=2), RANDOM.integers(0, 256, (24, 32, 3))
    image[:, :20] = 0
    shape = load("depth.npz", saved(np.savez, points=image, colors=colors))
    np.testing.assert_array_equal(shape.points, image.reshape(-1, 3))
    np.testing.assert_allclose(shape.colors, colors.reshape(-1, 3) / 255, atol=1e-6)
    np.testing.assert_array_equal(from_array(np.dstack([image, down])).points, shape.points)


@pytest.mark.parametrize("size", [(48, 128), (100, 100), (400, 1000), (700, 1024)])
@pytest.mark.parametrize("kind", ["centred", "positive", "sorted", "frames", "scattered", "padded"])
def test_a_stack_of_clouds_is_refused_whatever_its_proportions(size, kind):
    clouds = np.random.default_rng(0).uniform(-1, 1, (*size, 3))
    stack = {
        "centred": lambda: clouds,
        "positive": lambda: clouds + 2,
        "sorted": lambda: np.take_along_axis(clouds, clouds[..., :1].argsort(axis=1), axis=1),
        "frames": lambda: clouds[0] + clouds / 100,
        "scattered": lambda: clouds + 50 * clouds[:, :1],
        "padded": lambda: clouds * np.tri(*size, 9)[..., None],
    }[kind]()
    with pytest.raises(UserError, match="many clouds"):
        from_array(stack)


def test_a_stack_of_clouds_is_refused_as_fields_too(tmp_path):
    x, y, z = np.random.default_rng(0).uniform(-1, 1, (3, 8, 500))
    np.save(tmp_path / "a.npy", np.rec.fromarrays([x, y, z], names="x,y,z"))
    np.savez(tmp_path / "a.npz", x=x, y=y, z=z)
    for name in "a.npy", "a.npz":
        with pytest.raises(UserError, match="many clouds"):
            read(tmp_path / name)


def test_public_files_have_the_manifests_counts(shared):
    with (shared / "formats/manifest.tsv").open() as file:
        entries = list(csv.DictReader(file, delimiter="\t"))
    assert entries
    for entry in entries:
        path = shared / "formats" / entry["file"]
        assert len(read(path).points) == int(entry["vertices_or_points"]), path
        assert prepare(path, 1024, Handling()).points.shape == (1024, 6), path
        faces, expected = read(path).faces, int(entry["faces"] or 0) * (2 if "quad" in entry["quirk"] else 1)
        assert (0 if faces is None else len(faces)) == expected, path


def test_known_faults_give_the_true_shape_or_an_allowed_refusal(shared):
    with (shared / "faults/manifest.tsv").open() as file:
        entries = [entry for entry in csv.DictReader(file, delimiter="\t") if entry["file"] != "depth_zeros.ply"]
    assert entries
    for entry in entries:
        try:
            shape = read(shared / "faults" / entry["file"])
        except UserError as error:
            assert "refuse" in entry["right result"], error
            assert "damaged" not in str(error) and "crashed" not in str(error)
            continue
        truth = shapes.Shape(**np.load(shared / "faults" / entry["shape"]))
        assert shape.up == "y" if not entry["up"] else (shape.up or "y") == entry["up"], entry
        if truth.faces is not None:
            assert area(shape) == pytest.approx(area(truth), rel=1e-5), entry
            continue
        points = shape.points[np.isfinite(shape.points).all(axis=1)]
        points = points[:, [0, 2, 1]] * [1, 1, -1] if shape.up == "z" else points
        found, expected = (np.sort((xyz - xyz.mean(0)) / xyz.std(0).max(), 0) for xyz in (points, truth.points))
        np.testing.assert_allclose(found, expected, atol=0.02, err_msg=entry["file"])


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
MAPS["lists.ply"] = listed_ply("binary_little_endian", UTM)
MAPS["map.gltf"] = gltf(XYZ, mode=0, nodes=[{"mesh": 0, "translation": (UTM - XYZ)[0].tolist()}])
MAPS["map.e57"] = e57((scan(XYZ), {"translation": (UTM - XYZ)[0]}))


@pytest.mark.parametrize("name", MAPS)
def test_map_coordinates_keep_their_millimetres(load, name):
    np.testing.assert_allclose(load(name, MAPS[name]).points, UTM, rtol=0, atol=1e-6)


def test_whole_millimetres_are_not_taken_for_row_numbers(load):
    np.testing.assert_array_equal(load("mm.xyz", rows(XYZ * 8, RGB)).points, XYZ * 8)
    np.testing.assert_array_equal(load("mm.xyz", rows(range(60), XYZ * 8)).points, XYZ * 8)


@pytest.mark.parametrize("options", [{}, {"index": False}, {"sep": "\t"}, {"sep": " "}, {"index_label": "id"}])
def test_the_headings_of_pandas_are_not_a_point(load, options):
    np.testing.assert_array_equal(load("mm.csv", pd.DataFrame(MILLIMETRES).to_csv(**options)).points, MILLIMETRES)


def test_the_index_of_pandas_is_not_x_whatever_it_holds(load):
    content = pd.DataFrame(MILLIMETRES, index=RGB[:, 0]).to_csv()
    np.testing.assert_array_equal(load("mm.csv", content).points, MILLIMETRES)


@pytest.mark.parametrize("extra", [RGB, RGB[:, 0] / 255, NORMALS])
def test_a_cloud_sorted_by_x_is_not_taken_for_times(load, extra):
    points = XYZ[XYZ[:, 0].argsort()]
    np.testing.assert_array_equal(load("sorted.xyz", rows(points, extra)).points, points)


def test_a_grid_of_heights_is_not_taken_for_times(load):
    points = np.column_stack([np.indices((6, 10)).reshape(2, -1).T / 4, XYZ[:, 2]])
    np.testing.assert_array_equal(load("grid.xyz", rows(points, RGB[:, 0] * 200)).points, points)


def test_three_decimals_everywhere_are_not_taken_for_digit_groups(load):
    points = np.abs(XYZ) + 1
    content = pd.DataFrame(points).to_csv(sep=";", decimal=",", float_format="%.3f", header=False)
    np.testing.assert_array_equal(load("local.csv", content).points, points)


@pytest.mark.parametrize("line", ["1.5 2.5\n", "#1.5 2.5 3.5 1 2 3\n", "#N/A #N/A #N/A 1 2 3\n"])
@pytest.mark.parametrize("place", [0, 30])
def test_an_unreadable_row_is_counted(load, line, place):
    content = rows(XYZ[:place], RGB[:place]) + line + rows(XYZ[place:], RGB[place:])
    points = load("stray.xyz", content).points
    assert np.isnan(points[place]).any()
    np.testing.assert_array_equal(np.delete(points, place, axis=0), XYZ)


@pytest.mark.parametrize(("faint", "plain"), [(-6, -1), (0.001, 0.8)])
def test_invisible_splats_are_counted_and_the_rest_have_colours(load, faint, plain):
    weights = {f"f_dc_{i}": (RGB[:, i] / 255 - 0.5) / 0.28209479 for i in range(3)}
    opacity = np.where(np.arange(60) < 10, faint, plain)
    for colors in weights, dict(zip("rgb", RGB.T, strict=True)):
        shape = load("splats.ply", float_ply(x=XYZ[:, 0], y=XYZ[:, 1], z=XYZ[:, 2], opacity=opacity, **colors))
        assert np.isnan(shape.points[:10]).all()
        np.testing.assert_array_equal(shape.points[10:], XYZ[10:])
        np.testing.assert_allclose(shape.colors, RGB / 255, atol=1e-6)


@pytest.mark.parametrize("extra", [NORMALS, RGB / 255, np.column_stack([RGB[:, 0] * 9.5, NORMALS])])
def test_whole_coordinates_before_fractions_are_not_taken_for_labels(extra):
    np.testing.assert_array_equal(from_array(np.column_stack([MILLIMETRES, extra])).points, MILLIMETRES)


@pytest.mark.parametrize("place", [(0, 0), (3, -2), (12, 20)])
def test_a_thin_upright_rod_is_not_taken_for_degrees(place):
    angles = np.arange(500)
    rod = np.column_stack([0.0008 * np.cos(angles) + place[0], 0.0008 * np.sin(angles) + place[1], angles / 500])
    np.testing.assert_array_equal(from_array(rod).points, rod)


@pytest.mark.parametrize("place", [(10, 45), (-122, 38), (-34, 151), (3.4, 6.5)])
def test_an_array_in_degrees_is_refused(place):
    with pytest.raises(UserError, match="degrees"):
        from_array(XYZ / 500 * [4e-5, 2e-5, 1] + [*place, 30])


def test_the_scans_of_an_e57_are_posed_and_their_invalid_points_counted(load):
    first = scan(XYZ, cartesianInvalidState=np.repeat([0, 2], [50, 10])), {}
    second = scan(XYZ), {"rotation": np.array([0.0, 0, 0, 1]), "translation": np.array([5.0, 0, 0])}
    expected = np.vstack([XYZ[:50], XYZ * [-1, -1, 1] + [5, 0, 0], np.full((10, 3), np.nan)])
    np.testing.assert_allclose(load("two.e57", e57(first, second)).points, expected, atol=1e-6)


@pytest.mark.parametrize("name", FILES)
def test_up_is_set_only_where_the_file_says_so(load, name):
    z_up = name.endswith(("las", "laz", "e57", "kitti.bin", "pcd.bin", "survey.csv"))
    y_up = name.endswith(("glb", "gltf", "dae", "scanobjectnn.bin"))
    assert load(name, FILES[name]).up == ("z" if z_up else "y" if y_up else None)


def test_an_array_in_memory_follows_the_rules_of_a_file():
    np.testing.assert_array_equal(from_array(XYZ.T.astype(np.float32)).points, XYZ)
    np.testing.assert_allclose(from_array(np.hstack([XYZ, RGB])).colors, RGB / 255, atol=1e-6)
    with pytest.raises(UserError, match="many clouds"):
        from_array(RANDOM.normal(size=(400, 1024, 3)))


@pytest.mark.parametrize("hole", ["nan,nan,nan,9,9,9\n", ",,,9,9,9\n", "n/a,1,2,9,9,9\n"])
def test_rows_with_holes_stay_as_nan_even_at_the_top(load, hole):
    points = load("holes.csv", hole * 40 + rows(XYZ, RGB, delimiter=",")).points
    assert np.isnan(points[:40, 0]).all()
    np.testing.assert_array_equal(points[40:], XYZ)


@pytest.mark.parametrize("name", MESHES)
def test_a_mesh_comes_back(load, name):
    shape = load(name, MESHES[name])
    np.testing.assert_allclose(shape.points[shape.faces], BOX.triangles, atol=1e-6)
    assert shape.colors is None


WEDGE = BOX.copy().apply_translation([1, 2, 4])  # which no turn or mirror leaves in its place


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("axis", TURNS)
def test_an_fbx_is_turned_from_the_axis_that_it_declares(load, axis, binary):
    up, sign = "xyz".index(axis[-1]), -1 if "-" in axis else 1
    stored = trimesh.Trimesh(WEDGE.vertices @ upright(np.eye(3), axis).T, WEDGE.faces, process=False)
    for others in {}, {"FrontAxis": (up + 1) % 3, "CoordAxis": (up + 2) % 3, "CoordAxisSign": sign}:
        shape = load("turned.fbx", fbx(("wedge", stored), binary=binary, UpAxis=up, UpAxisSign=sign, **others))
        assert (shape.up, shape.turned) == ("y", axis)
        np.testing.assert_allclose(shape.points[shape.faces], WEDGE.triangles, atol=1e-6)


@pytest.mark.parametrize("axis", "xyz")
def test_a_dae_is_turned_from_the_axis_that_it_declares_and_is_in_metres(load, axis):
    stored = 1000 * WEDGE.triangles.reshape(-1, 3) @ upright(np.eye(3), axis).T
    shape = load("turned.dae", collada(stored, f"{axis.upper()}_UP").replace("<asset>", '<asset><unit meter="0.001"/>'))
    assert (shape.up, shape.turned) == ("y", axis)
    np.testing.assert_allclose(shape.points[shape.faces], WEDGE.triangles, atol=1e-6)


SHOWN, UNSEEN = (["Visibility", "Visibility", "", "A", value] for value in (1.0, 0.0))
MOVED = ["Lcl Translation", "Lcl Translation", "", "A", 1.0, 2.0, 4.0]
PARTS = {
    "hidden": [("box", BOX, SHOWN, MOVED), ("hull", HULL, UNSEEN)],
    "hidden first": [("hull", HULL, MOVED, UNSEEN), ("box", BOX, MOVED)],
    "not shown": [("box", BOX, MOVED), ("hull", HULL, ["Show", "bool", "", "", 0])],
    "in a hidden group": [("box", BOX, MOVED), ("group", None, UNSEEN), ("hull", HULL, SHOWN)],
    "named a collider": [("box", BOX, MOVED), ("UCX_box_00", HULL, SHOWN)],
    "a hidden joint": [("box", BOX, MOVED), ("joint", None, UNSEEN)],
    "all hidden": [("box", BOX, MOVED, UNSEEN)],
    "in a moved group": [("marker", None), ("group", None, MOVED), ("collision_sensor", BOX)],
}


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("name", PARTS)
def test_only_what_an_fbx_shows_is_read(load, name, binary):
    shape = load("parts.fbx", fbx(*PARTS[name], binary=binary, nested=True))
    np.testing.assert_allclose(shape.points[shape.faces], WEDGE.triangles, atol=1e-6)


def test_a_part_of_a_dae_may_be_only_lines(load):
    text = collada(CORNERS)
    wire = collada(CORNERS + 9, primitive="lines").partition("<library_geometries>")[2].partition("</library_g")[0]
    for name in "gsav":
        wire = wire.replace(f'"{name}"', f'"{name}2"').replace(f'"#{name}"', f'"#{name}2"')
    text = text.replace("</library_geometries>", wire + "</library_geometries>")
    shape = load("wire.dae", text.replace("</node>", '</node><node><instance_geometry url="#g2"/></node>'))
    np.testing.assert_allclose(shape.points[shape.faces], BOX.triangles, atol=1e-6)


def test_a_file_is_not_given_the_error_of_the_one_before(load):
    messages = set()
    for earlier in "junk", fbx(("box", BOX))[:200]:
        with pytest.raises(UserError):
            load("earlier.fbx", earlier)
        with pytest.raises(UserError, match="no surfaces") as error:
            load("skeleton.fbx", fbx(("joint", None)))
        messages.add(str(error.value))
    assert len(messages) == 1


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


OUTLINES = {  # corners and area
    "square": ([[0, 0], [1, 0], [1, 1], [0, 1]], 1),
    "dart": ([[0, 0], [1, 3], [2, 0], [1, 9]], 6),
    "U": ([[0, 0], [3, 0], [3, 2], [2, 2], [2, 1], [1, 1], [1, 2], [0, 2]], 5),
    "frame": ([[0, 0], [3, 0], [3, 3], [0, 3], [0, 0], [1, 1], [1, 2], [2, 2], [2, 1], [1, 1]], 8),
}


@pytest.mark.parametrize("suffix", ["obj", "off", "ply"])
@pytest.mark.parametrize(("scale", "origin"), [(1, 0), (0.001, 0), (0.1, UTM[0])])
@pytest.mark.parametrize("name", OUTLINES)
def test_polygons_keep_their_area_from_any_corner_at_any_size_and_place(load, name, scale, origin, suffix):
    outline, expected = OUTLINES[name]
    points = np.insert(outline, 1, 0, axis=1) * scale + origin
    size = len(points)
    polygons = np.array([np.roll(range(size), turn) for turn in range(size)])
    content = {
        "obj": "".join([f"v {rows([point])}" for point in points] + [f"f {rows([p + 1])}" for p in polygons]),
        "off": f"OFF\n{size} {size} 0\n" + rows(points) + rows([size] * size, polygons),
        "ply": ply("binary_little_endian", points, polygons),
    }
    assert area(load(f"polygons.{suffix}", content[suffix])) == pytest.approx(size * expected * scale**2)


def test_a_fan_becomes_triangles(load):
    assert area(load("fan.gltf", gltf(HOUSE, mode=6))) == 5


@pytest.mark.parametrize(("sparse", "uri"), [(False, "my%20box.bin"), (True, "my box.bin")])
def test_a_gltf_may_name_a_file_in_its_folder_and_no_other(tmp_path, sparse, uri):
    (tmp_path / "inner").mkdir()
    (tmp_path / "my box.bin").write_bytes(kitti(CORNERS) + np.arange(36, dtype="<u4").tobytes())
    (tmp_path / "box.gltf").write_text(gltf(CORNERS, uri, sparse=sparse))
    assert area(read(tmp_path / "box.gltf")) == BOX.area
    for outside in "../my box.bin", "%2E%2E/my box.bin", str(tmp_path / "my box.bin"):
        (tmp_path / "inner/box.gltf").write_text(gltf(CORNERS, outside, sparse=sparse))
        with pytest.raises(UserError, match="not in its folder"):
            read(tmp_path / "inner/box.gltf")


def test_a_scenes_nested_transforms_and_instances_are_applied(load):
    nodes = [{"scale": [2, 2, 2], "children": [1, 2]}, {"mesh": 0}, {"mesh": 0, "translation": [5, 0, 0]}]
    shape = load("scene.glb", glb(lambda header: header.update(nodes=nodes, scenes=[{"nodes": [0]}])))
    assert area(shape) == pytest.approx(2 * 4 * BOX.area)
    assert (shape.points[:, 0].min(), shape.points[:, 0].max(), shape.up) == (-1, 11, "y")


def test_materials_and_textures_are_not_opened(load, monkeypatch, in_process):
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


def early_laz():
    data = bytearray(las(True))
    data[data.index(b"laszip encoded") + 52] = 1  # the kind of compressor
    return bytes(data)


def degrees():
    data = laspy.create(point_format=0)
    data.header.scales = [1e-7, 1e-7, 0.01]
    data.x, data.y, data.z = (XYZ * [1e-5, 1e-5, 1] + [10, 45, 0]).T
    return saved(data.write)


def grouped(mark, delimiter):
    return pd.DataFrame(MILLIMETRES).map(lambda value: f"{value:,}".replace(",", mark)).to_csv(sep=delimiter)


CUBE = RANDOM.uniform(size=(3000, 3))
AHEAD = np.abs(XYZ) / 100 + [10, 5, 0]
BAD = {
    "empty.ply": (b"", "empty"),
    "model.step": (b"1", "unknown format"),
    "page.ply": ("<html>\nNot found\n</html>\n", "no end_header"),
    "page.obj": ("<html>\nNot found\n</html>\n", "no points"),
    "header.csv": ("x,y,z\n", "rows of three"),
    "utf16.csv": (COMMAS.encode("utf-16"), "UTF-16"),
    "word.xyz": (CLEAN + "1 oops 3\n", "'oops' in column 2"),
    "first word.xyz": ("1 oops 3\n" + CLEAN, "'oops' in column 2"),
    "ragged.csv": ("x,y,z\n" + COMMAS + "1,5,2,3\n", "line 62"),
    "frames.xyz": (f"60\n{CLEAN}" * 3, "several counted blocks"),
    "trajectory.xyz": (PLAIN["atoms.xyz"] * 2, "several counted blocks"),
    "cut.xyz": (CLEAN + "1.5 2", "truncated"),
    "commas twice.csv": ("x,y,z\n" + rows(XYZ + 0.01, delimiter=",").replace(".", ","), "does not fit 6 columns"),
    "groups.xyz": (CLEAN + "1,234 1 1\n", "mixes decimal marks"),
    "unnamed.csv": ("time,a,b,c\n" + rows(NORMALS[:, 0], XYZ, delimiter=","), "which columns are x, y and z"),
    "flat.csv": ("x,y,intensity\n" + COMMAS, "which columns are x, y and z"),
    "label.xyz": (rows(RGB[:, 0] % 3, XYZ), "may be x or a label"),
    "whole label.csv": (rows(RGB[:, 0] % 3, MILLIMETRES, delimiter=","), "may be x or a label"),
    "label.npy": (saved(np.save, np.column_stack([RGB[:, 0] % 3, XYZ])), "may be x or a label"),
    "whole ids.xyz": (rows(range(0, 180, 3), MILLIMETRES), "may be x or a label"),
    "times.xyz": (rows(np.sort(NORMALS[:, 0]), XYZ), "may be x or a label, id or time"),
    "even times.xyz": (rows(np.arange(60) / 10, NORMALS), "may be x or a label, id or time"),
    "clock.xyz": (rows(1.7e9 + NORMALS[:, 0], XYZ), "may be x or a label, id or time"),
    "no z.csv": (pd.DataFrame(XYZ * [1, 1, np.nan]).to_csv(), "fewer than three columns"),
    "comma groups.csv": (grouped(",", ","), "digit groups"),
    "point groups.csv": (grouped(".", ";"), "digit groups"),
    "commas twice without names.csv": (rows(AHEAD, delimiter=",").replace(".", ","), "cut in two"),
    "degrees.las": (degrees(), "degrees"),
    "degrees.xyz": (rows(XYZ * [1e-5, 1e-5, 1] + [10, 45, 0]), "degrees"),
    "early.laz": (early_laz(), "not supported"),
    "packed.ply": (float_ply(packed_position=XYZ[:, 0]), "packed Gaussian splats, which are not supported"),
    "dict.npy": (saved(np.save, {"xyz": XYZ}), "pickled objects are not supported"),
    "dict.npz": (saved(np.savez, {"xyz": XYZ}), "no plain array"),
    "photo.npy": (saved(np.save, RGB.astype(np.uint8).reshape(6, 10, 3)), "a picture"),
    "first.gltf": (gltf(CORNERS, asset={"version": "1.0"}), "glTF 1 is not supported"),
    "lines.dae": (collada(CORNERS, primitive="lines"), "no surfaces"),
    "word.dae": (collada(CORNERS).replace("<p>0", "<p>x"), "more than whole numbers"),
    "old.fbx": (fbx(("box", BOX), version=6100), "before version 7 is not supported"),
    "old binary.fbx": (fbx(("box", BOX), version=6100, binary=True), "before version 7 is not supported"),
    "splats.gltf": (gltf(XYZ, mode=0, extensionsUsed=["KHR_gaussian_splatting"]), "splatting, which is not supported"),
    "hidden.gltf": (gltf(CORNERS, extensionsUsed=["KHR_node_visibility"]), "visibility, which is not supported"),
    "later.npy": (saved(np.save, XYZ).replace(b"NUMPY\1", b"NUMPY\4"), "of a supported kind .*version"),
    "sweep.csv": (SWEEP, "may be x or a label"),
    "whole sweep.xyz": (rows(STAMPS, RGB[:, 0], LASERS, MILLIMETRES), "may be x or a label"),
    "numbered sweep.xyz": (rows(range(60), RGB[:, 0], LASERS, XYZ), "may be x or a label"),
    "sweep.npy": (saved(np.save, np.column_stack([NORMALS[:, :2], LASERS, XYZ])), "may be x or a label"),
    "short header.txt": ("x y z\n" + rows(XYZ, RGB[:, 0]), "does not fit 4 columns"),
    "bits.npz": (saved(np.savez, points=XYZ, occupancies=np.packbits(LASERS > 3)), "'occupancies' may say which"),
    "booleans.h5": (hdf5(x=XYZ[:, 0], y=XYZ[:, 1], z=XYZ[:, 2], object=LASERS > 3), "'object' may say which"),
    "distances.npz": (saved(np.savez, points=XYZ, sdf=XYZ[:, 0]), "'sdf' may say which"),
    "signs.npz": (saved(np.savez, pos=XYZ, neg=XYZ[:40]), "'neg' may say which"),
    "padded.npz": (saved(np.savez, points=XYZ, num_points=40), "'num_points' may say which"),
    "joined.npz": (saved(np.savez, pos=XYZ, batch=np.sort(LASERS)), "'batch' may say which"),
    "cube.npz": (saved(np.savez, points=CUBE, labels=(CUBE.sum(axis=1) > 1).astype(int)), "'labels' may say which"),
    "map.dae": (collada(CORNERS + UTM[0]), "too far from the origin"),
    "page.e57": ("<html>Not found</html>" * 100, "not a whole .e57 file"),
    "positive three.bin": (kitti(AHEAD), "not rows of 4"),
    "five.bin": (kitti(AHEAD, NORMALS[:, :2]), "not rows of 4"),
    "eight.bin": (kitti(AHEAD, NORMALS[:, 0], RGB, RGB[:, 0] % 3), "not rows of 4"),
    "doubles.bin": (AHEAD.tobytes(), "not rows of 4"),
    "three.bin": (kitti(XYZ), "not rows of 4"),
    "batch.h5": (hdf5(data=np.ones((5, 60, 3)), label=np.ones((5, 1))), "many clouds"),
    "padded batch.npy": (
        saved(np.save, np.stack([XYZ, XYZ[::-1]] * 15) + np.where(np.tri(30, 60, 40), 0, np.nan)[..., None]),
        "many clouds",
    ),
    "batch with holes.npy": (saved(np.save, np.where(XYZ[7] == XYZ, np.nan, [XYZ, XYZ[::-1], -XYZ])), "many clouds"),
    "two.npz": (saved(np.savez, chair=XYZ, table=XYZ), r"chair \(60, 3\), table \(60, 3\)"),
    "embeddings.npy": (saved(np.save, np.ones((40, 512))), "not N rows of x, y, z"),
    "linked.h5": (hdf5(points={"shape": (9, 3), "dtype": "f4", "external": "other.raw"}), "another file"),
    "linked.glb": (
        glb(lambda header: header["buffers"][0].update(uri="other.bin")),
        "other.bin, which is not in its folder",
    ),
    "draco.glb": (glb(lambda header: header.update(extensionsUsed=["KHR_draco_mesh_compression"])), "draco"),
    "short.obj": ("v 1 2\n" + MESHES["box.obj"], "row 1 with 2 columns"),
    "records.las": (las(False)[:100] + struct.pack("<I", 10**6) + las(False)[104:], "truncated"),
    "stray.obj": (MESHES["box.obj"] + "f 1 2 99\n", "vertex that is not in the file"),
    "stray.ply": (ply("ascii", HOUSE, [[0, 1, 9]]), "vertex that is not in the file"),
    "huge.ply": (ply("ascii").replace(b"vertex 60", b"vertex 10000001"), "limit"),
    "huge.pcd": (pcd("binary_compressed").replace(b"POINTS 60", b"POINTS 10000001"), "limit"),
    "huge.laz": (las(True)[:107] + struct.pack("<I", 10**9) + las(True)[111:], "limit"),
    "huge.off": ("OFF\n10000001 0 0\n", "limit"),
    "huge.npz": (saved(np.savez_compressed, np.zeros((10_000_001, 3), np.int8)), "limit"),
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
def test_the_limits_hold_without_a_header(load, monkeypatch, in_process, limit, name):
    monkeypatch.setattr(shapes, limit, 30)
    with pytest.raises(UserError, match="over the limit"):
        load(name, FILES[name])


UNCOUNTED = ("xyz", "xyzn", "xyzrgb", "txt", "csv", "tsv", "obj", "bin", "text.stl", "ending.stl", "fbx")
COUNTED = [name for name in FILES if not name.endswith(UNCOUNTED)]


@pytest.mark.parametrize("name", COUNTED)
def test_a_truncated_file_is_refused_wherever_it_was_cut(load, name):
    content = encoded(FILES[name])
    whole_lines = content[:-12].rfind(b"\n") + 1
    for cut in [*np.linspace(len(content) // 8, len(content) - 12, 12, dtype=int), whole_lines]:
        with pytest.raises(UserError, match=name):
            load(name, content[:cut])


@pytest.mark.parametrize("word", ["normal", "outer", "vertex", "endloop"])
def test_a_text_stl_cut_within_a_facet_is_refused(load, word):
    with pytest.raises(UserError, match="truncated"):
        load("cut.stl", MESHES["text.stl"].rpartition(word)[0])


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
