//! Random numbers, against those that TensorFlow draws.

use tapeflow::random::{self, Generator};

use crate::prelude::*;

#[test]
fn stateless_uniform_numbers_are_tensorflows() {
    let unit = |dtype| random::stateless_uniform([3], [1, 2], 0, 1, dtype);
    assert_is(unit(DType::F32), [0.8440604, 0.19204533, 0.9962232]);
    assert_is(unit(DType::F64), [0.7524837538451801, 0.9697857725627486, 0.17592233912897481]);
    assert_is(unit(DType::F16), [0.54296875, 0.2353515625, 0.060546875]);
    assert_is(unit(DType::BF16), [0.34375, 0.8828125, 0.484375]);
    let whole = |dtype| random::stateless_uniform([5], [1, 2], -3, 1000, dtype);
    assert_is(whole(DType::I32), [97, 284, 647, 168, 310]);
    assert_is(whole(DType::I64), [928, 223, 146, 184, 767]);
    assert_is(tf::nn::stateless_dropout(c([1; 8]), 0.5, [1, 2]), [2, 0, 2, 0, 0, 2, 0, 0]);
}

#[test]
fn stateless_normal_numbers_are_tensorflows() {
    let normal = |dtype| random::stateless_normal([5], [1, 2], 0, 1, dtype).slice(s![2..]);
    assert_is(normal(DType::F32), [0.07356432, 0.04643455, -1.3015898]);
    assert_is(normal(DType::F64), [-1.469047669443883, 1.147747453689489, -0.7218813856153005]);
    let cut =
        |dtype| random::stateless_truncated_normal([39], [1, -2], 0, 1, dtype).slice(s![-5..;2]);
    assert_is(cut(DType::F32), [1.7529004, 0.20049003, -0.17326503]);
    assert_is(cut(DType::F64), [-1.0901643396334864, 0.5638181030668624, -1.2396084759618802]);
}

#[test]
fn a_generator_follows_tensorflows_and_keeps_its_state_in_a_variable() -> Result<()> {
    let generator = Generator::from_seed(7)?;
    assert_is(generator.normal([3], 0, 1, DType::F32), [-1.3240396, 0.28785667, -0.8757901]);
    let saved = generator.state().value();
    for _ in 0..2 {
        generator.state().assign(&saved)?;
        assert_is(generator.uniform([2], 0, 100, DType::I32), [94, 3]);
        assert_is(generator.state(), [1287, 0, 0]);
    }
    Ok(())
}

#[test]
fn a_seed_replays_a_sequence_of_different_draws() -> Result<()> {
    let draws = |seed| {
        random::set_seed(seed);
        [(); 2].map(|()| random::uniform([], 0, 1, DType::F64).scalar::<f64>().unwrap())
    };
    let first = draws(5);
    assert_ne!(first[0], first[1]);
    assert_eq!(draws(5), first);
    assert_ne!(draws(6), first);
    Ok(())
}

#[test]
fn dropout_keeps_the_mean_and_its_gradient_reuses_the_mask() -> Result<()> {
    random::set_seed(1);
    let x = c([1; 10_000]);
    let tape = watching(&x);
    let y = tf::nn::dropout(&x, 0.2);
    assert!((tf::reduce_mean(&y, ..).scalar::<f32>()? - 1.0).abs() < 0.02);
    assert_is(tf::stack([tf::reduce_min(&y, ..), tf::reduce_max(&y, ..)], 0), [0.0, 1.25]);
    assert_is(tape.gradient(&y, &x)?, y);
    Ok(())
}

#[test]
fn stateless_choices_and_new_seeds_are_tensorflows() {
    assert_is(random::stateless_shuffle([0, 1, 2, 3, 4, 5], [1, 2]), [4, 5, 0, 3, 1, 2]);
    let logits = [[0.0, 1.0, f32::NEG_INFINITY, 0.5]];
    assert_is(random::stateless_categorical(logits, 6, [1, 2]), [[3, 3, 0, 3, 1, 1]]);
    let seeds = [[1_105_988_140, 1_738_052_849], [-335_576_002, 370_444_179]];
    assert_eq!(random::split([1, 2], 2).to_vec::<i32>().unwrap(), seeds.as_flattened());
    assert_eq!(random::fold_in([1, 2], 3).to_vec::<i32>().unwrap(), [seeds[0][0], 3]);
    let nothing = random::categorical([[f32::NAN]], 1);
    assert_fails(nothing.check(), ErrorKind::InvalidArgument, "no finite logit");
}
