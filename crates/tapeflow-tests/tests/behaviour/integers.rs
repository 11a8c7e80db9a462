//! Narrow integers, as values and as indices, give what `i64` gives wherever the result fits.

use tapeflow::image::{ResizeMethod, resize};
use tapeflow::{Direction, Side, linalg, math, nn, random};

use crate::prelude::*;

const NARROW: [(DType, i64, i64); 5] = [
    (DType::I8, -128, 127),
    (DType::U8, 0, 255),
    (DType::I16, -32768, 32767),
    (DType::U16, 0, 65535),
    (DType::I32, -2147483648, 2147483647),
];

macro_rules! named {
    ($x:ident: $($body:expr;)*) => {
        [$((stringify!($body), (|$x| $body) as fn(&Tensor) -> Tensor)),*]
    };
}

fn values(x: Tensor) -> Result<Vec<f64>> {
    tf::cast(x, DType::F64).to_vec()
}

fn nonzero(x: &Tensor) -> Tensor {
    tf::select(tf::equal(x, 0), 1, x)
}

#[test]
fn values_near_the_ends_of_a_dtype_do_not_wrap_on_the_way() -> Result<()> {
    let functions = named! { x:
        tf::reduce_sum(x, 1);
        tf::reduce_mean(x, 1);
        tf::reduce_mean(tf::tile(x, [1, 100]), ..);
        tf::cumsum(x, 0);
        math::segment_mean(x, [0, 0, 0, 1]);
        math::unsorted_segment_mean(tf::tile(x, [100, 1]), tf::zeros([400], DType::I32), 1);
        math::segment_max(x, [0, 0, 2, 2]);
        math::floordiv(x, tf::reverse(nonzero(x), 0));
        math::floormod(x, tf::reverse(nonzero(x), 0));
        tf::truncatediv(x, tf::reverse(nonzero(x), 0));
        tf::truncatemod(x, tf::reverse(nonzero(x), 0));
        tf::abs(x);
        nn::relu6(x);
        linalg::trace(x);
        tf::argmin(x, 0);
        tf::sort(x, 1, Direction::Descending);
        tf::argsort(x, 0, Direction::Descending);
        math::top_k(x, 2)[1].clone();
        tf::searchsorted(tf::sort(x, 1, Direction::Ascending), x, Side::Left);
        resize(tf::reshape(x, [1, 4, 4, 1]), [7, 5], ResizeMethod::Bilinear);
    };
    let mut rng = fastrand::Rng::with_seed(0);
    for (dtype, low, high) in NARROW {
        for _ in 0..8 {
            let choices = [low, low + 1, low / 2, 0, 3, high / 2, high - 1, high];
            let x: Vec<_> = (0..16).map(|_| choices[rng.usize(..8)]).collect();
            let x = Tensor::from_vec(x, [4, 4])?;
            for (source, f) in functions {
                for (found, expected) in values(f(&tf::cast(&x, dtype)))?.iter().zip(values(f(&x))?)
                {
                    let fits = (low as f64..=high as f64).contains(&expected);
                    assert!(!fits || *found == expected, "{source} in {dtype}, of {x}");
                }
            }
        }
    }
    Ok(())
}

#[test]
fn the_largest_index_of_a_dtype_is_an_index_like_any_other() -> Result<()> {
    fn table() -> Tensor {
        tf::reshape(tf::range(0f32, 90000, 1), [300, 300])
    }
    let functions = named! { i:
        tf::gather(table(), i, 1);
        tf::gather_nd(table(), tf::stack([i, i], 1));
        tf::scatter_nd(tf::stack([i, i], 1), c([1, 2, 3]), [300, 300]);
        tf::one_hot(i, 300);
        tf::sequence_mask(i, 300);
        tf::repeat([1, 2, 3], i, 0);
        tf::reverse_sequence(table().slice(s![..3]), i, 1, 0);
        tf::dynamic_stitch([i], [c([1, 2, 3])]);
        tf::dynamic_partition(c([1, 2, 3]), i, 300).remove(1);
        math::bincount(i, None, 0);
        math::segment_sum(c([1, 2, 3]), i);
        math::unsorted_segment_mean(c([1, 2, 3]), i, 300);
        math::in_top_k(i, table().slice(s![..3]), 200);
        math::invert_permutation(tf::concat([i.slice(s![2..]), tf::range(i.slice(s![0]) - 1, i.slice(s![2]), 1)], 0));
        linalg::band_part(table(), i.slice(s![2]), i.slice(s![1]));
        nn::sparse_softmax_cross_entropy_with_logits(i, table().slice(s![..3]));
    };
    for (dtype, _, high) in &NARROW[..2] {
        let indices = tf::constant([1, 100, *high]);
        for (source, f) in functions {
            let found = values(f(&tf::cast(&indices, *dtype)))?;
            assert!(found == values(f(&indices))?, "{source} in {dtype}");
        }
    }
    Ok(())
}

#[test]
fn a_range_may_span_its_whole_dtype() -> Result<()> {
    assert_is(tf::range(-128i8, 127, 100), [-128, -28, 72]);
    assert_is(tf::range(127i8, -128, -128), [127, -1]);
    let drawn = random::stateless_uniform([1000], [1, 2], i32::MIN, i32::MAX, DType::I32);
    assert!(tf::reduce_max(&drawn, ..).scalar::<i32>()? > i32::MAX / 10 * 9);
    assert!(tf::reduce_min(&drawn, ..).scalar::<i32>()? < i32::MIN / 10 * 9);
    Ok(())
}

#[test]
fn the_mean_of_64_bit_integers_is_exact_where_their_sum_would_wrap() -> Result<()> {
    assert_eq!(tf::reduce_mean([i64::MAX, i64::MAX - 2], ..).scalar::<i64>()?, i64::MAX - 1);
    assert_eq!(tf::reduce_mean([i64::MIN, i64::MIN + 1], ..).scalar::<i64>()?, i64::MIN + 1);
    assert_eq!(tf::reduce_mean([u64::MAX; 3], ..).scalar::<u64>()?, u64::MAX);
    Ok(())
}
