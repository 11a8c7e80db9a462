//! Graphs and loops that are longer than a stack. Work that grew with the square of their size
//! would not end in any reasonable time.

use tapeflow::{Graph, Session, TensorArray};

use crate::prelude::*;

fn on_a_small_stack(work: fn() -> Result<()>) {
    std::thread::Builder::new().stack_size(256 << 10).spawn(work).unwrap().join().unwrap().unwrap();
}

/// 200,000 ops, which compute `x` again.
fn chain(x: &Tensor) -> Tensor {
    (0..100_000).fold(x.clone(), |y, _| x * 2 - y)
}

#[test]
fn a_huge_function_traces_differentiates_runs_and_drops() {
    on_a_small_stack(|| {
        let f = tf::function(|x: Tensor| Ok(chain(&x)));
        assert_is(f.call(c(3))?, 3);
        assert_is(d(|x| f.call(x.clone()).unwrap(), &c(3)), 1);
        assert_is(tf::function(|x: Tensor| Ok(d(chain, &x))).call(c(3))?, 1);
        Ok(())
    });
}

#[test]
fn a_huge_graph_builds_differentiates_runs_and_drops() {
    on_a_small_stack(|| {
        let graph = Graph::new();
        let x = graph.build(|| Ok(tf::placeholder("x", DType::F32, [])))?;
        let y = graph.build(|| Ok(chain(&x)))?;
        let fetches = [tf::gradients(&y, &x)?, y];
        assert_is(tf::stack(Session::new(&graph).run(fetches, &[(&x, &c(3))])?, 0), [1, 3]);
        Ok(())
    });
}

#[test]
fn a_long_loop_fills_an_array_and_differentiates_it() {
    on_a_small_stack(|| {
        let copies = |x: &Tensor| {
            let step = |(i, list): (Tensor, TensorArray)| {
                let previous = list.read(&i - 1);
                Ok((&i + 1, list.write(i, previous)))
            };
            let start = (tf::constant(1), TensorArray::growing(DType::F32, [64]).write(0, x));
            tf::while_loop(start, |(i, _)| Ok(tf::less(i, 30_000)), step).unwrap().1.stack()
        };
        assert_is(d(copies, &c([1; 64])), [30_000; 64]);
        assert_is(tf::function(|x: Tensor| Ok(d(copies, &x))).call(c([1; 64]))?, [30_000; 64]);
        Ok(())
    });
}

#[test]
fn a_graph_tells_apart_very_many_variables_of_one_name() -> Result<()> {
    let named = |_| Variable::builder(0f32).name("w").build();
    let variables = Graph::new().build(|| (0..50_000).map(named).collect::<Result<Vec<_>>>())?;
    assert_eq!(variables[49_999].name(), "w_49999:0");
    Ok(())
}

#[test]
fn a_long_tape_is_asked_about_each_step_and_takes_a_custom_gradient_at_each() -> Result<()> {
    let mut x = c(1);
    let tape = watching(&x);
    for _ in 0..50_000 {
        let y = tf::custom_gradient(&x, |x| Ok((-x, |dy: Tensor| Ok(dy * 5))))?;
        assert_eq!(tape.gradient(&y, &x)?.scalar::<f32>()?, 5.0);
        x = y;
    }
    Ok(())
}
