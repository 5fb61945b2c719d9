"""Table 1's cameras, light and background, which both renderers use. Blender imports this too: no torch here."""

import math

CAMERAS = 12
DISTANCE = 1.8
FOCAL_MM, SENSOR_MM = 35, 32
RADIUS = 0.74  # the largest ball that such a camera sees whole
SUN, AMBIENT, ALBEDO, BACKGROUND = 1.0, 0.25, 0.8, 0.5

Vector = tuple[float, float, float]


def direction(azimuth: float, elevation: float) -> Vector:
    """Degrees to a unit vector, with y up and azimuth 0 along z."""
    around, above = math.radians(azimuth), math.radians(elevation)
    return math.sin(around) * math.cos(above), math.sin(above), math.cos(around) * math.cos(above)


def elevation_of(camera: int) -> int:
    return 15 * (camera % 3)


def camera_axes(camera: int) -> list[Vector]:
    """Right, up and backwards. The camera stands at DISTANCE times the last."""
    azimuth, elevation = 30 * camera, elevation_of(camera)
    return [direction(azimuth + 90, 0), direction(azimuth, elevation + 90), direction(azimuth, elevation)]


def towards_sun(camera: int) -> Vector:
    """45 degrees up and 30 to the camera's right, so that every view shows a lit side."""
    return direction(30 * camera + 30, 45)
