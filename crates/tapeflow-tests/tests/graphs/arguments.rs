//! References and derived structs, as what functions, loops, datasets and tapes take.

use std::collections::BTreeMap;

use tapeflow::data::{Batches, Dataset};
use tapeflow::distribute::Strategy;
use tapeflow::{Function, Nest, TensorArray, TensorSpec, Traceable, dims};

use crate::prelude::*;

#[derive(Debug, Traceable, Nest)]
struct Example {
    features: Tensor,
    labels: (Tensor, Vec<Tensor>),
    mask: Option<Tensor>,
}

fn example(features: Tensor) -> Example {
    Example { labels: (&features * 10, vec![&features * 100]), mask: None, features }
}

#[derive(Debug, Traceable, Nest)]
struct Line<W> {
    slope: W,
    offset: W,
}

#[test]
fn references_and_values_share_one_trace() -> Result<()> {
    let subtract = tf::function(|(a, b): (Tensor, Tensor)| Ok(a - b));
    for n in 0..3 {
        let pair = (c([n, 5]), c([1, 2]));
        let (a, b) = &pair;
        assert_is(subtract.call((a, b))?, [n - 1, 3]);
        assert_is(subtract.call((a.clone() * 1, b))?, [n - 1, 3]);
        assert_is(subtract.call(&pair)?, [n - 1, 3]);
        // What was lent has not been overwritten.
        assert_is(a, [n, 5]);
    }
    assert_eq!(subtract.trace_count(), 1);
    Ok(())
}

#[test]
fn a_lent_tensor_keeps_its_gradient_and_a_lent_variable_is_updated() -> Result<()> {
    let (x, total) = (c(3), v(1));
    let accumulate =
        tf::function(|(x, total): (Tensor, Variable)| total.assign_add(&x).map(|()| tf::square(x)));
    assert_is(d(|x| accumulate.call((x, &total)).unwrap(), &x), 6);
    assert_is(&total, 4);
    Ok(())
}

#[test]
fn types_are_inferred_from_the_call_and_from_the_closure() -> Result<()> {
    assert_is(tf::function(|x| Ok(tf::square(x))).call(c(3))?, 9);
    assert_is(tf::function(|(a, b)| Ok(tf::add(a, b))).call((&c(3), c(4)))?, 7);

    fn generic<A: Traceable>(argument: A) -> Result<A::Values> {
        let identity: Function<A, A> = tf::function::<A, A>(Ok);
        identity.call(argument)
    }
    assert_is(generic(v(2))?, 2);

    let sum = tf::function(|terms: Vec<Tensor>| Ok(tf::add_n(terms)));
    assert_is(sum.call((1..4).map(c).collect())?, 6);

    type Empty = (Option<Tensor>, Vec<Tensor>, BTreeMap<u8, Tensor>);
    assert_is(tf::function(|_: Empty| Ok(c(1))).call((None, vec![], BTreeMap::new()))?, 1);
    Ok(())
}

#[test]
fn a_struct_goes_in_and_out_of_a_function() -> Result<()> {
    let swap = tf::function(|Example { features, labels: (label, more), mask }| {
        let features = mask.map_or(features.clone(), |mask| features * mask);
        Ok(Example { features: label, labels: (features, more), mask: None })
    });
    let lent = &example(c([1, 2]));
    let swapped = swap.call(lent)?;
    assert_is(swapped.features, [10, 20]);
    assert_is(swapped.labels.0, [1, 2]);
    assert_is(&swapped.labels.1[0], [100, 200]);

    // As many tensors of the same shapes, in another structure.
    let masked =
        Example { labels: (c([0, 0]), vec![]), mask: Some(c([0, 1])), ..example(c([1, 2])) };
    assert_is(swap.call(masked)?.labels.0, [0, 2]);
    assert_eq!(swap.trace_count(), 2);
    Ok(())
}

#[test]
fn a_signature_lists_a_structs_tensors_in_the_order_of_its_fields() -> Result<()> {
    #[derive(Traceable)]
    struct Rows(Tensor, Tensor);

    let regroup = tf::function(|Rows(x, width)| Ok(tf::reshape(&x, dims![x.dim(0), -1, &width])))
        .input_signature([TensorSpec::new(DType::F32, [-1, 6]), TensorSpec::new(DType::I32, [])]);
    for (rows, width) in [(1, 2), (4, 3)] {
        let y = regroup.call(Rows(tf::ones([rows, 6], DType::F32), tf::constant(width as i32)))?;
        assert_eq!(y.dims()?, [rows, 6 / width, width]);
    }
    assert_eq!(regroup.trace_count(), 1);
    Ok(())
}

#[test]
fn a_struct_of_variables_goes_in_by_reference_and_comes_out_as_values() -> Result<()> {
    let descend = tf::function(|line: Line<Variable>| {
        let tape = GradientTape::new();
        let Line { slope, offset } = tape.gradient(&line.slope * 5 + &line.offset, &line)?;
        line.slope.assign_sub(slope).and(line.offset.assign_sub(offset)).map(|()| line)
    });
    let line = Line { slope: v(20), offset: v(7) };
    descend.call(&line)?;
    let values: Line<Tensor> = descend.call(&line)?;
    assert_is(values.slope, 10);
    assert_is(&line.offset, 5);
    Ok(())
}

#[test]
fn a_struct_is_a_loops_state() -> Result<()> {
    #[derive(Traceable)]
    struct Powers {
        step: Tensor,
        power: Tensor,
        all: TensorArray,
    }

    let powers = |x: Tensor| {
        let all = TensorArray::new(DType::F32, 3, []);
        let start = Powers { step: tf::constant(0), power: x.clone(), all };
        let advance = |Powers { step, power, all }| {
            Ok(Powers { all: all.write(&step, &power), step: step + 1, power: power * &x })
        };
        Ok(tf::while_loop(start, |state| Ok(tf::less(&state.step, 3)), advance)?.all.stack())
    };
    assert_is(powers(c(2))?, [2, 4, 8]);
    assert_is(tf::function(powers).call(c(2))?, [2, 4, 8]);
    assert_is(d(|x| tf::function(powers).call(x).unwrap(), &c(2)), 1 + 4 + 12);
    Ok(())
}

#[test]
fn a_struct_is_cut_into_batches_and_stacked_into_them() -> Result<()> {
    let last: Example = Batches::new(example(c([1, 2, 3])), 2)?.epoch(0).last().unwrap();
    assert_is(&last.labels.1[0], [300]);

    let (part, rows): (Example, _) = Strategy::current().split(&last)?;
    assert_is(part.labels.0, [30]);
    assert_is(rows, 1);

    let first = (1..4).map(|n| example(c(n))).batch(2).next().unwrap()?;
    assert_is(first.features, [1, 2]);
    assert_is(first.labels.0, [10, 20]);
    Ok(())
}

#[test]
fn an_unconnected_field_is_an_error_or_zeros_or_none() -> Result<()> {
    let line = Line { slope: c(2), offset: c(1) };
    let tape = watching(&line);
    let y = &line.slope * 5;

    assert_fails(tape.gradient(&y, &line), ErrorKind::Unconnected, "source 1");
    let Line { slope, offset } = tape.gradient(&y, tf::or_zeros(&line))?;
    assert_is(tf::stack([slope, offset], 0), [5, 0]);
    assert_some(tape.gradient(&y, tf::or_none(&line))?, [Some(5), None]);
    Ok(())
}
