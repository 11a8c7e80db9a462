//! Threads, and chains that are longer than a stack.

use std::thread;

use crate::prelude::*;

#[test]
fn threads_with_their_own_tapes_share_a_variable() {
    let w = &v(3);
    let slope = |k: i32| {
        let tape = GradientTape::new();
        tape.gradient(k * w * w, w).unwrap()
    };
    let slopes = thread::scope(|scope| {
        [1, 2, 3, 4].map(|k| scope.spawn(move || slope(k))).map(|t| t.join().unwrap())
    });
    assert_is(tf::stack(slopes, 0), [6, 12, 18, 24]);
}

#[test]
fn updates_are_atomic() {
    let (counter, wide, ones) = (v(0), v([0; 10_000]), c([1; 10_000]));
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                for _ in 0..1000 {
                    counter.assign_add(1).and(wide.assign_add(&ones)).unwrap();
                }
            });
        }
        for _ in 0..300 {
            let values = wide.value().to_vec::<f32>().unwrap();
            assert!(values.iter().all(|&value| value == values[0]));
        }
    });
    assert_is(counter, 8000);
    assert_is(wide, [8000; 10_000]);
}

#[test]
fn a_million_ops_differentiate_and_drop_on_a_small_stack() {
    let chain = || {
        let x = v(1);
        let negated = || (0..1_000_000).fold(x.value(), |y, _| -y);
        let tape = GradientTape::new();
        assert_is(tape.gradient(negated(), &x).unwrap(), 1);
        let unused = GradientTape::new();
        assert_is(negated(), 1);
        drop(unused);
    };
    thread::Builder::new().stack_size(256 << 10).spawn(chain).unwrap().join().unwrap();
}

#[test]
fn running_statistics_move_atomically() -> Result<()> {
    let norm = &tf::layers::BatchNorm::builder(1).momentum(0.0).build()?;
    thread::scope(|scope| {
        for spread in [0, 100] {
            scope.spawn(move || {
                for _ in 0..3000 {
                    norm.call([[-spread], [spread]], true).check().unwrap();
                    let variance = norm.moving_variance().value().scalar::<f32>().unwrap();
                    assert!(variance == 0.0 || variance == 10_000.0, "{variance}");
                }
            });
        }
    });
    Ok(())
}
