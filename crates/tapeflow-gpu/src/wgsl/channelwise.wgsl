// Windows that keep channels apart: depthwise convolution and pooling. Each function gives one
// channel `c` of one pixel of its result, from the arrays `a` and `b`.

const OUTSIDE = 0xffffffffu;

fn tap_count() -> u32 { return p.taps_y * p.taps_x; }
fn at(pixel: u32, c: u32) -> u32 { return pixel * p.channels + c; }

// Where a tap is from the corner of the window, less the padding. It wraps where it is negative.
fn offset(tap: u32) -> vec2u {
    let cell = vec2u(tap / p.taps_x, tap % p.taps_x);
    return cell * vec2u(p.dilation_y, p.dilation_x) - vec2u(p.padding_y, p.padding_x);
}

// The pixel that `tap` reads at `stop`. Both are numbered through the batch.
fn pixel_at(stop: u32, tap: u32) -> u32 {
    let line = stop / p.stops_x;
    let corner = vec2u(line % p.stops_y, stop % p.stops_x) * vec2u(p.stride_y, p.stride_x);
    let cell = corner + offset(tap);
    let pixel = (line / p.stops_y * p.input_y + cell.x) * p.input_x + cell.y;
    return select(OUTSIDE, pixel, all(cell < vec2u(p.input_y, p.input_x)));
}

// The stop at which `tap` reads `pixel`.
fn stop_at(pixel: u32, tap: u32) -> u32 {
    let line = pixel / p.input_x;
    let strides = vec2u(p.stride_y, p.stride_x);
    let corner = vec2u(line % p.input_y, pixel % p.input_x) - offset(tap);
    let place = corner / strides;
    let stop = (line / p.input_y * p.stops_y + place.x) * p.stops_x + place.y;
    let is_inside = all(corner < vec2u(p.stops_y, p.stops_x) * strides);
    return select(OUTSIDE, stop, is_inside && all(place * strides == corner));
}

// `a` is the images, and `b` the filters.
fn depthwise_output(stop: u32, c: u32) -> f32 {
    var sum = 0.0;
    for (var tap = 0u; tap < tap_count(); tap++) {
        let pixel = pixel_at(stop, tap);
        if pixel != OUTSIDE { sum += a(at(pixel, c)) * b(at(tap, c)); }
    }
    return sum;
}

// `a` is the filters, and `b` the output's gradient.
fn depthwise_images(pixel: u32, c: u32) -> f32 {
    var sum = 0.0;
    for (var tap = 0u; tap < tap_count(); tap++) {
        let stop = stop_at(pixel, tap);
        if stop != OUTSIDE { sum += a(at(tap, c)) * b(at(stop, c)); }
    }
    return sum;
}

// `a` is the images, and `b` the output's gradient. Gives one of `p.runs` parts of the sum, as
// `[runs, taps]`.
fn depthwise_filters(place: u32, c: u32) -> f32 {
    var sum = 0.0;
    for (var stop = place / tap_count(); stop < p.all_stops; stop += p.runs) {
        let pixel = pixel_at(stop, place % tap_count());
        if pixel != OUTSIDE { sum += a(at(pixel, c)) * b(at(stop, c)); }
    }
    return sum;
}

// `a` is the images. Gives the first tap that has the maximum, or a NaN.
fn winner(stop: u32, c: u32) -> f32 {
    var best = 0.0;
    var found = OUTSIDE;
    for (var tap = 0u; tap < tap_count(); tap++) {
        let pixel = pixel_at(stop, tap);
        if pixel == OUTSIDE { continue; }
        let value = a(at(pixel, c));
        if found == OUTSIDE || value > best || (is_nan(value) && !is_nan(best)) {
            best = value;
            found = tap;
        }
    }
    return f32(found);
}

// `a` is the images, and `b` the values to read at their maxima.
fn pick_at_max(stop: u32, c: u32) -> f32 { return b(at(pixel_at(stop, u32(winner(stop, c))), c)); }

// `a` is each stop's `winner`, and `b` the output's gradient.
fn send_to_max(pixel: u32, c: u32) -> f32 {
    var sum = 0.0;
    for (var tap = 0u; tap < tap_count(); tap++) {
        let stop = stop_at(pixel, tap);
        if stop != OUTSIDE && a(at(stop, c)) == f32(tap) { sum += b(at(stop, c)); }
    }
    return sum;
}

// The number of taps that are inside the image at `stop`.
fn coverage(stop: u32) -> f32 {
    let corner = vec2u(stop / p.stops_x % p.stops_y * p.stride_y, stop % p.stops_x * p.stride_x);
    let dilations = vec2u(p.dilation_y, p.dilation_x);
    let start = vec2u(p.padding_y, p.padding_x);
    let end = start + vec2u(p.input_y, p.input_x);
    let before_start = (max(start, corner) - corner + dilations - 1u) / dilations;
    let before_end = (max(end, corner) - corner + dilations - 1u) / dilations;
    let inside = min(before_end, vec2u(p.taps_y, p.taps_x)) - before_start;
    return f32(inside.x * inside.y);
}

// `a` is the images.
fn scaled_sum(stop: u32, c: u32, exponent: i32) -> f32 {
    var sum = 0.0;
    for (var tap = 0u; tap < tap_count(); tap++) {
        let pixel = pixel_at(stop, tap);
        if pixel != OUTSIDE { sum += ldexp(a(at(pixel, c)), exponent); }
    }
    return sum;
}

fn average(stop: u32, c: u32) -> f32 {
    let sum = scaled_sum(stop, c, 0);
    if is_finite(sum) { return sum / coverage(stop); }
    // The sum may have overflowed where the mean does not.
    return ldexp(scaled_sum(stop, c, -16) / coverage(stop), 16);
}

// `a` is the output's gradient.
fn spread_average(pixel: u32, c: u32) -> f32 {
    var sum = 0.0;
    for (var tap = 0u; tap < tap_count(); tap++) {
        let stop = stop_at(pixel, tap);
        if stop != OUTSIDE { sum += a(at(stop, c)) / coverage(stop); }
    }
    return sum;
}
