// What the implicit products of a convolution read. A cell's place is that of a stop plus that of a
// tap. It wraps where it is negative, so one comparison tells whether it is inside the image.

// `[image, y, x]` of pixels that are numbered through a batch.
fn pixels(numbers: vec4u, height: u32, width: u32) -> Places {
    return Places(numbers / width / height, numbers / width % height, numbers % width);
}

// The corners of the window at these stops.
fn stops(numbers: vec4u) -> Places {
    let stop = pixels(numbers, p.stops_y, p.stops_x);
    let y = stop.y * STRIDE_Y - p.padding_y;
    let x = stop.x * STRIDE_X - p.padding_x;
    return Places(((stop.at * p.input_y + y) * p.input_x + x) * p.channels, y, x);
}

// `[channel, y, x]` within the window, of elements that are numbered through `[taps, channels]`.
fn cells(numbers: vec4u, channels: u32) -> Places {
    let tap = numbers / channels;
    return Places(numbers % channels, tap / TAPS_X * DILATION_Y, tap % TAPS_X * DILATION_X);
}

fn taps(numbers: vec4u) -> Places {
    let cell = cells(numbers, p.channels);
    return Places((cell.y * p.input_x + cell.x) * p.channels + cell.at, cell.y, cell.x);
}

fn four_where(is_inside: vec4<bool>, at: vec4u) -> vec4f {
    return select(vec4f(), four_on_left(select(vec4u(), at, is_inside)), is_inside);
}

fn read_images(a: Places, b: Places) -> vec4f {
    let is_inside = (a.y + b.y < vec4u(p.input_y)) & (a.x + b.x < vec4u(p.input_x));
    return four_where(is_inside, a.at + b.at);
}

// The output's gradient at the stops from which a cell of `[taps, features]` reads these pixels.
fn read_stops(pixel: Places, cell: Places) -> vec4f {
    let y = pixel.y + p.padding_y - cell.y;
    let x = pixel.x + p.padding_x - cell.x;
    let is_inside = (y < vec4u(p.stops_y * STRIDE_Y)) & (x < vec4u(p.stops_x * STRIDE_X));
    let is_stop = (y % STRIDE_Y == vec4u()) & (x % STRIDE_X == vec4u());
    let stop = (pixel.at * p.stops_y + y / STRIDE_Y) * p.stops_x + x / STRIDE_X;
    return four_where(is_inside & is_stop, stop * p.features + cell.at);
}
