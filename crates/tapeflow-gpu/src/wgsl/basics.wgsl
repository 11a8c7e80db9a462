// What every shader has.

const THREADS = 256u;

@group(0) @binding(0) var<uniform> p: Parameters;

// The workgroups are a grid, since an adapter limits their number along each axis.
@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) place: vec3u, @builtin(local_invocation_index) thread: u32) {
    let group = place.y * p.groups_across + place.x;
    if group < p.groups {
        run(group, thread);
    }
}

// A driver may assume that floats are finite, so infinities and NaNs are made and tested by their
// bits.
const INFINITE = 0x7f800000u;
const SIGN = 0x80000000u;

fn from_bits(bits: u32) -> f32 { return bitcast<f32>(bits); }
fn infinity() -> f32 { return from_bits(INFINITE); }
fn nan() -> f32 { return from_bits(0x7fc00000u); }
fn magnitude_bits(x: f32) -> u32 { return bitcast<u32>(x) & ~SIGN; }
fn is_nan(x: f32) -> bool { return magnitude_bits(x) > INFINITE; }
fn is_inf(x: f32) -> bool { return magnitude_bits(x) == INFINITE; }
fn is_finite(x: f32) -> bool { return magnitude_bits(x) < INFINITE; }

fn with_sign(x: f32, donor: f32) -> f32 {
    return from_bits(magnitude_bits(x) | (bitcast<u32>(donor) & SIGN));
}

// NaN if either is.
fn larger(x: f32, y: f32) -> f32 { return select(max(x, y), nan(), is_nan(x) | is_nan(y)); }
fn smaller(x: f32, y: f32) -> f32 { return select(min(x, y), nan(), is_nan(x) | is_nan(y)); }

// The high and the low half of a product.
fn multiply_wide(a: u32, b: u32) -> vec2u {
    let x = vec2u(a >> 16u, a & 0xffffu);
    let y = vec2u(b >> 16u, b & 0xffffu);
    let middle = x.x * y.y + ((x.y * y.y) >> 16u);
    let carried = x.y * y.x + (middle & 0xffffu);
    return vec2u(x.x * y.x + (middle >> 16u) + (carried >> 16u), a * b);
}
