"""Runs inside Blender, and renders Table 1's scene with Cycles. `train --renderer blender` starts it.

    blender --background --python renders/blender.py -- JOB.json ...

A job holds "points", dense and framed with y up, and "camera". Its picture is written beside it as JOB.png.
"""

import json
import math
import runpy
import sys
from pathlib import Path
from typing import Any

import bpy
from mathutils import Matrix, Vector

TABLE1 = runpy.run_path(str(Path(__file__).with_name("scene.py")))  # Blender's Python does not have refine3d
RESOLUTION, VOXEL, THICKNESS = 512, 0.008, 0.017


def add(name: str, data: Any) -> Any:
    thing = bpy.data.objects.new(name, data)
    bpy.context.scene.collection.objects.link(thing)
    return thing


def set_up() -> None:
    bpy.ops.wm.read_factory_settings(use_empty=True)
    scene = bpy.context.scene
    scene.render.engine, scene.cycles.samples, scene.cycles.use_denoising = "CYCLES", 12, False
    scene.render.resolution_x = scene.render.resolution_y = RESOLUTION
    scene.view_settings.view_transform = "Standard"

    scene.camera = add("camera", bpy.data.cameras.new("camera"))
    scene.camera.data.lens, scene.camera.data.sensor_width = TABLE1["FOCAL_MM"], TABLE1["SENSOR_MM"]
    add("sun", bpy.data.lights.new("sun", "SUN")).data.energy = math.pi * TABLE1["SUN"]  # Lambert's law divides by pi

    # The world lights the object with the ambient strength, and looks mid-grey to the camera.
    scene.world = bpy.data.worlds.new("world")
    scene.world.use_nodes = True
    nodes, links = scene.world.node_tree.nodes, scene.world.node_tree.links
    strength = nodes.new("ShaderNodeMapRange")
    strength.inputs["To Min"].default_value = TABLE1["AMBIENT"]
    strength.inputs["To Max"].default_value = ((TABLE1["BACKGROUND"] + 0.055) / 1.055) ** 2.4  # sRGB to linear
    links.new(nodes.new("ShaderNodeLightPath").outputs["Is Camera Ray"], strength.inputs["Value"])
    links.new(strength.outputs["Result"], nodes["Background"].inputs["Color"])


def surface_of(points: list[list[float]]) -> Any:
    """One smooth skin around the points. Without a material, Cycles shades it as Lambertian with albedo 0.8."""
    mesh = bpy.data.meshes.new("shape")
    corners = [(x, y, z) for x in (-1, 1) for y in (-1, 1) for z in (-1, 1)]
    sides = [(0, 1, 3, 2), (4, 6, 7, 5), (0, 4, 5, 1), (2, 3, 7, 6), (0, 2, 6, 4), (1, 5, 7, 3)]
    vertices = [
        [p + 0.75 * THICKNESS * c for p, c in zip(point, corner, strict=True)] for point in points for corner in corners
    ]
    mesh.from_pydata(
        vertices, [], [[8 * cube + corner for corner in side] for cube in range(len(points)) for side in sides]
    )
    shape = add("shape", mesh)
    skin = shape.modifiers.new("skin", "REMESH")
    skin.mode, skin.voxel_size, skin.use_smooth_shade = "VOXEL", VOXEL, True
    shape.modifiers.new("smooth", "SMOOTH").iterations = 120
    return shape


def render(file: Path) -> None:
    job, scene = json.loads(file.read_text()), bpy.context.scene
    axes = Matrix(TABLE1["camera_axes"](job["camera"]))
    scene.camera.matrix_world = Matrix.Translation(TABLE1["DISTANCE"] * axes[2]) @ axes.transposed().to_4x4()
    bpy.data.objects["sun"].rotation_euler = Vector(TABLE1["towards_sun"](job["camera"])).to_track_quat("Z").to_euler()
    shape = surface_of(job["points"])
    scene.render.filepath = str(file.with_suffix(".png"))
    bpy.ops.render.render(write_still=True)
    bpy.data.meshes.remove(shape.data)


if __name__ == "__main__":
    set_up()
    for argument in sys.argv[sys.argv.index("--") + 1 :]:
        render(Path(argument))
