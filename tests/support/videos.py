"""Writes small video files."""

import cv2


def write_video(path, image_paths, fps=5):
    """Write the image files, which have one size, as the frames of the MJPEG file `path`."""
    frames = [cv2.imread(str(image)) for image in image_paths]
    writer = cv2.VideoWriter(
        str(path), cv2.VideoWriter.fourcc(*"MJPG"), fps, frames[0].shape[1::-1]
    )
    for frame in frames:
        writer.write(frame)
    writer.release()
    return path
