//! Checks every batching rule against a loop over the examples.

use std::collections::BTreeSet;

use super::{Applied, Entry, leading_name, table};
use crate::engine::op::{Batch, Extent, Mapped, OpRef, evaluate};
use crate::{self as tf, DType, ErrorKind, GradientTape, Result, Tensor, TensorSpec};

const EXAMPLES: usize = 3;

/// The primitives that take their examples one at a time whichever inputs differ, and why.
const WITHOUT_RULE: [(&str, &str); 7] = [
    ("Coordinates", "gives a shape that depends on the values"),
    ("Distinct", "gives a shape that depends on the values"),
    ("Range", "gives a shape that depends on the values"),
    ("Reserve", "gives a place in a random stream"),
    ("Sample", "draws from one place in a random stream"),
    ("Shuffle", "draws from one place in a random stream"),
    ("SizesOf", "gives the same for every example"),
];

/// Each way to choose one or more of `count` inputs. Of many, it is each one, and all.
fn subsets(count: usize) -> Vec<Vec<bool>> {
    let all = (1u64 << count.min(63)) - 1;
    let masks =
        (1..=all.min(1 << 12)).filter(|mask| count <= 5 || mask.is_power_of_two()).chain([all]);
    masks
        .collect::<BTreeSet<_>>()
        .iter()
        .map(|mask| (0..count).map(|input| mask >> input & 1 == 1).collect())
        .collect()
}

fn agree(found: &Tensor, expected: &Tensor) -> Result<bool> {
    if found.spec()? != expected.spec()? {
        return Ok(false);
    }
    let [found, expected] = [found, expected].map(|x| tf::cast(x, DType::Complex128));
    let (gap, size) = (tf::abs(&found - &expected), tf::abs(&expected));
    let is_near =
        tf::logical_or(tf::less_equal(gap, (&size + 1) * 1e-10), tf::equal(&found, &expected));
    let both_nan = tf::logical_and(tf::math::is_nan(tf::abs(found)), tf::math::is_nan(size));
    tf::reduce_all(tf::logical_or(is_near, both_nan), ..).scalar()
}

/// For each example, its own of the `chosen` inputs and the first example's of the others.
fn mixed(examples: &[Vec<Tensor>], chosen: &[bool]) -> Vec<Vec<Tensor>> {
    let input = |own: &[Tensor], input: usize| {
        if chosen[input] { &own[input] } else { &examples[0][input] }.clone()
    };
    examples.iter().map(|own| (0..chosen.len()).map(|index| input(own, index)).collect()).collect()
}

/// Stacks each tensor over the examples.
fn stacked(examples: &[Vec<Tensor>]) -> Result<Vec<Tensor>> {
    let stack = |place: usize| tf::stack(examples.iter().map(|own| &own[place]), 0);
    (0..examples[0].len()).map(stack).map(|stack| stack.check().map(|()| stack)).collect()
}

/// The inputs of op number `index` in each of the `runs`. Indices that a run takes from its source
/// code would be the same in all, so the second example has them in reverse.
fn examples_of(runs: &[Vec<Applied>], index: usize) -> Option<Vec<Vec<Tensor>>> {
    let is_alike = |(op, _): &&Applied| *op == runs[0][index].0;
    let mut examples = runs
        .iter()
        .map(|run| Some(run.get(index).filter(is_alike)?.1.clone()))
        .collect::<Option<Vec<_>>>()?;
    for x in examples[1]
        .iter_mut()
        .filter(|x| x.dtype().is_integer() && x.rank().is_ok_and(|rank| rank > 0))
    {
        *x = tf::reverse(&*x, 0);
    }
    examples.iter().flatten().all(Tensor::has_value).then_some(examples)
}

/// Whether the rule agrees with a loop, or `None` if there is no rule or the loop fails.
fn check_rule(op: &OpRef, examples: &[Vec<Tensor>], chosen: &[bool]) -> Result<Option<bool>> {
    let examples = mixed(examples, chosen);
    let one_by_one = examples.iter().map(|own| Ok(evaluate(&**op, &mut own.clone())?.to_vec()));
    let expected = one_by_one.collect::<Result<Vec<_>>>().and_then(|all| stacked(&all));
    let (Ok(expected), Ok(rows)) = (expected, stacked(&examples)) else { return Ok(None) };

    let input = |((rows, shared), &is_batched): ((Tensor, &Tensor), &bool)| Mapped {
        tensor: if is_batched { rows } else { shared.clone() },
        is_batched,
    };
    let inputs: Vec<_> = rows.into_iter().zip(&examples[0]).zip(chosen).map(input).collect();
    match op.batch(&Batch { op, inputs: &inputs, extent: &Extent::new(EXAMPLES.into()) }) {
        Err(error) if error.kind() == ErrorKind::Unsupported => Ok(None),
        found => found?
            .iter()
            .zip(&expected)
            .try_fold(true, |all, (a, b)| Ok(all && agree(a, b)?))
            .map(Some),
    }
}

#[test]
fn a_rule_gives_what_a_loop_does_whichever_inputs_are_batched() -> Result<()> {
    let (mut seen, mut checked, mut failures) = (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
    for entry in table::entries() {
        let runs = (0..EXAMPLES).map(|seed| entry.applied_at(seed)).collect::<Result<Vec<_>>>()?;
        for (index, (op, inputs)) in
            runs[0].iter().enumerate().filter(|(_, (op, _))| op.is_pure_built_in())
        {
            let Some(examples) = examples_of(&runs, index) else { continue };
            let name = leading_name(&format!("{:?}", &**op));
            for chosen in subsets(inputs.len()) {
                match check_rule(op, &examples, &chosen) {
                    Ok(None) => {}
                    Ok(Some(true)) => _ = checked.insert(name.clone()),
                    wrong => {
                        _ = failures.insert(format!(
                            "{:?} for {chosen:?} in {}: {wrong:?}",
                            &**op, entry.source
                        ))
                    }
                }
            }
            seen.insert(name);
        }
    }
    assert!(failures.is_empty(), "{}", Vec::from_iter(failures).join("\n"));
    WITHOUT_RULE.iter().for_each(|(name, _)| _ = seen.remove(*name));
    assert_eq!(seen, checked, "an op has no batching rule, or needs no exemption");
    Ok(())
}

/// The entry's value, and the gradients of its squares.
fn value_and_gradients(entry: &Entry, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let (tape, inputs) = (GradientTape::new(), inputs.iter().map(tf::identity).collect::<Vec<_>>());
    tape.watch(&inputs);
    let y = (entry.function)(&inputs)?;
    Ok([vec![y.clone()], tape.gradient(tf::square(y), tf::or_zeros(&inputs))?].concat())
}

#[test]
fn every_entry_and_its_gradient_can_be_mapped_over_any_of_its_inputs() -> Result<()> {
    let mut failures = Vec::new();
    // A variable cannot be made in a trace.
    for entry in table::entries().filter(|entry| !entry.source.contains("Variable::new")) {
        let examples: Vec<_> = (0..EXAMPLES).map(|seed| entry.inputs(seed)).collect();
        for chosen in subsets(entry.inputs.len()) {
            let examples = mixed(&examples, &chosen);
            let expected = examples.iter().map(|own| value_and_gradients(&entry, own));
            let expected = stacked(&expected.collect::<Result<Vec<_>>>()?)?;

            let mapped = |rows: Vec<Tensor>| {
                let one = |own| {
                    value_and_gradients(&entry, &mixed(&[examples[0].clone(), own], &chosen)[1])
                };
                tf::vectorized_map(one, rows)
            };
            let rows = stacked(&examples)?;
            let any_size =
                |x: &Tensor| TensorSpec::new(x.dtype(), vec![-1; x.spec_unchecked().shape.rank()]);
            let traced = tf::function(mapped).input_signature(rows.iter().map(any_size));
            for (way, found) in
                [("eagerly", mapped(rows.clone())), ("for any size", traced.call(rows))]
            {
                let agrees = found.and_then(|found| {
                    found
                        .iter()
                        .zip(&expected)
                        .try_fold(true, |all, (a, b)| Ok(all && agree(a, b)?))
                });
                if !matches!(agrees, Ok(true)) {
                    failures.push(format!("{} for {chosen:?}, {way}: {agrees:?}", entry.source));
                }
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

#[test]
fn the_jacobian_of_every_entry_has_the_gradient_of_each_element() -> Result<()> {
    let mut failures = Vec::new();
    for entry in table::entries() {
        let (tape, inputs) = (GradientTape::persistent(), entry.inputs(0));
        tape.watch(&inputs);
        let y = (entry.function)(&inputs)?;
        // Only the first has more elements than the inputs, for which forward mode is chosen.
        let room =
            inputs.iter().map(|x| x.spec_unchecked().shape.len().unwrap_or(0)).sum::<usize>();
        let copies = room / y.spec()?.count()?.max(1) + 1;
        let targets = [tf::stack(vec![&y; copies], -1), tf::reduce_sum(&y, ..), y];
        let elements = targets.each_ref().map(|target| tf::reshape(target, [-1]));
        for (target, elements) in targets.iter().zip(elements) {
            let count = elements.dims()?[0];
            let places = [0, count / 2, count - 1];
            let expected = places.map(|place| {
                tape.gradient(elements.slice(crate::s![place]), tf::or_zeros(&inputs))
            });
            let expected = stacked(&expected.into_iter().collect::<Result<Vec<_>>>()?)?;
            for (found, expected) in
                tape.jacobian(target, tf::or_zeros(&inputs))?.into_iter().zip(expected)
            {
                let shape = [&[count], &expected.dims()?[1..]].concat();
                if !agree(&tf::gather(tf::reshape(found, shape), places, 0), &expected)? {
                    failures.push(format!("{} as {}", entry.source, target.spec()?));
                }
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}
