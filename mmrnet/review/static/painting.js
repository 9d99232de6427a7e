// From Hounsfield units and heat to pixels, without WebGL.

const HEAT_STOPS = [[48, 60, 220], [30, 200, 220], [140, 240, 70], [250, 170, 40], [220, 30, 20]];
const MAX_HEAT_OPACITY = 0.6;

const heatColours = Array.from({ length: 256 }, (_, level) => {
  const place = (level / 256) * (HEAT_STOPS.length - 1);
  const [low, high] = HEAT_STOPS.slice(Math.floor(place));
  return low.map((value, channel) => value + (place % 1) * (high[channel] - value));
});

/** Draw a plane on a canvas of its own size, in the window from `low` to `high` HU. */
export function paint(canvas, { width, height, hu, heat }, [low, high], showsHeat) {
  if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
  const image = new ImageData(width, height);
  const [pixels, words, gain] = [image.data, new Uint32Array(image.data.buffer), 255 / (high - low)];
  for (let i = 0; i < hu.length; i++) {
    const grey = Math.max(0, Math.min(255, ((hu[i] - low) * gain + 0.5) | 0));
    words[i] = 0xff000000 | (grey * 0x010101);
  }
  for (let i = 0; showsHeat && i < heat.length; i++) {
    const opacity = MAX_HEAT_OPACITY * Math.min(1, heat[i] / 128);
    for (let channel = 0; opacity && channel < 3; channel++) {
      pixels[4 * i + channel] += opacity * (heatColours[heat[i]][channel] - pixels[4 * i + channel]);
    }
  }
  canvas.getContext("2d").putImageData(image, 0, 0);
}
