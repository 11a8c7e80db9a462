//! Random programs, on which every way of running and of differentiating must agree.

use tapeflow::debugging::without_passes;
use tapeflow::{ForwardAccumulator, Graph, Session, TensorSpec};

use crate::prelude::*;

struct Dice(u64);

impl Dice {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.0 >> 33) as usize % bound
    }
}

/// Each makes one more value from earlier ones, which it names by their distance from the last.
#[derive(Debug)]
enum Statement {
    Unary(usize, usize),
    Binary(usize, [usize; 2]),
    Read(usize),
    /// Updates a variable from a value, and then reads it.
    Update {
        variable: usize,
        value: usize,
        replaces: bool,
    },
    Branch(usize, [Vec<Statement>; 2]),
    Loop(usize, usize, Vec<Statement>),
    Scan(usize, Vec<Statement>),
    Recompute(usize, Vec<Statement>),
    /// Maps over the rows, with `vectorized_map` if the flag is set.
    Map(usize, bool, Vec<Statement>),
    /// A product whose custom gradient is not the true one, but is linear.
    Custom([usize; 2]),
}

/// Every value has rank 2, with `batch` or 1 rows, and 3 or 1 columns.
const UNARY: [fn(&Tensor) -> Tensor; 8] = [
    |x| tf::sin(x),
    |x| tf::tanh(x),
    |x| tf::nn::gelu(x),
    |x| tf::nn::softmax(x, 0),
    |x| tf::reduce_mean(x, tf::keep_dims(0)),
    |x| tf::reduce_prod(x, tf::keep_dims(1)),
    |x| tf::reverse(x, ..),
    |x| x + tf::stop_gradient(x) * 0.5,
];
const BINARY: [fn(&Tensor, &Tensor) -> Tensor; 5] = [
    |x, y| x + y,
    |x, y| tf::sin(x * y),
    |x, y| x / (tf::square(y) + 1),
    |x, y| tf::select(tf::less(x, 0.1), x, y),
    |x, y| tf::reduce_logsumexp(tf::concat([x - y, y + x], 1), tf::keep_dims(1)),
];

fn block(dice: &mut Dice, depth: usize) -> Vec<Statement> {
    let statement = |dice: &mut Dice| {
        let near = dice.below(3);
        match dice.below(if depth < 2 { 17 } else { 11 }) {
            0..3 => Statement::Unary(dice.below(UNARY.len()), near),
            3..8 => Statement::Binary(dice.below(BINARY.len()), [dice.below(2), dice.below(50)]),
            8 => Statement::Read(dice.below(4)),
            9 => Statement::Update {
                variable: dice.below(4),
                value: near,
                replaces: dice.below(2) == 0,
            },
            10 => Statement::Custom([near, dice.below(50)]),
            11 => Statement::Branch(near, [block(dice, depth + 1), block(dice, depth + 1)]),
            12 => Statement::Loop(near, dice.below(4), block(dice, depth + 1)),
            13 => Statement::Scan(near, block(dice, depth + 1)),
            14 => Statement::Recompute(near, block(dice, depth + 1)),
            choice => Statement::Map(near, choice == 15, block(dice, depth + 1)),
        }
    };
    (0..2 + dice.below(if depth == 0 { 9 } else { 3 })).map(|_| statement(dice)).collect()
}

/// Runs `statements` after `values`, and gives a result that depends on the last two.
fn run(
    statements: &[Statement],
    mut values: Vec<Tensor>,
    variables: &[Variable],
) -> Result<Tensor> {
    for statement in statements {
        let at = |distance: usize| &values[values.len() - 1 - distance % values.len()];
        let inner = |body, first: Tensor| run(body, [&values[..], &[first]].concat(), variables);
        let next = match *statement {
            Statement::Unary(op, x) => UNARY[op](at(x)),
            Statement::Binary(op, [x, y]) => BINARY[op](at(x), at(y)),
            Statement::Read(variable) => variables[variable % variables.len()].value(),
            Statement::Update { variable, value, replaces } => {
                let variable = &variables[variable % variables.len()];
                let change = tf::reduce_mean(at(value), ..);
                let change = tf::fill(variable.value().dynamic_shape(), change);
                if replaces {
                    variable.assign(change).map(|()| variable.value())?
                } else {
                    variable.add_and_fetch(change)?
                }
            }
            Statement::Branch(x, [ref yes, ref no]) => {
                let is_positive = tf::greater(tf::reduce_sum(at(x), ..), 0.1);
                tf::cond(is_positive, || inner(yes, at(x).clone()), || inner(no, at(x).clone()))?
            }
            Statement::Loop(x, count, ref body) => {
                let start = (tf::constant(0usize), at(x).clone());
                tf::while_loop(
                    start,
                    |(i, _)| Ok(tf::less(i, count)),
                    |(i, y)| Ok((i + 1, inner(body, y)?)),
                )?
                .1
            }
            Statement::Scan(x, ref body) => {
                let step = |sum: Tensor, row: Tensor| {
                    Ok(tf::reduce_mean(inner(body, tf::expand_dims(sum + row, 0))?, ..))
                };
                tf::expand_dims(tf::scan(step, at(x).clone(), tf::constant(0.5))?, 1)
            }
            Statement::Recompute(x, ref body) => {
                tf::recompute_grad(at(x).clone(), |x| inner(body, x))?
            }
            Statement::Map(x, is_vectorized, ref body) => {
                let one = |row| Ok(tf::reduce_mean(inner(body, tf::expand_dims(row, 0))?, 0));
                let map = if is_vectorized { tf::vectorized_map } else { tf::map_fn };
                map(one, at(x).clone())?
            }
            Statement::Custom([x, y]) => {
                let (x, y) = (at(x) + tf::zeros_like(at(y)), at(y) + tf::zeros_like(at(x)));
                tf::custom_gradient([x, y], |[x, y]| {
                    Ok((&x * &y, move |dy: Tensor| Ok([&dy * tf::sin(&y), dy * &x * 3])))
                })?
            }
        };
        values.push(next);
    }
    Ok(tf::tanh(&values[values.len() - 1] - &values[values.len() - 2] * 0.5))
}

fn new_variables() -> Result<[Variable; 2]> {
    Ok([Variable::new([[0.3, -0.7, 0.2]])?, Variable::new([[0.9]])?])
}

/// The result, and its first and second derivatives for the input and both variables.
fn derivatives(
    function: impl FnOnce(Tensor) -> Result<Tensor>,
    x: Tensor,
    variables: &[Variable; 2],
) -> Result<Vec<Tensor>> {
    let tape = watching(&x);
    let (y, sources) = (function(x.clone())?, tf::or_zeros((&x, variables)));
    let first = tape.gradient(&y, sources)?;
    let second = tape.gradient(squares(&first), sources)?;
    Ok(listed(y, first, second))
}

fn squares((x, [a, b]): &(Tensor, [Tensor; 2])) -> [Tensor; 3] {
    [x, a, b].map(tf::square)
}

fn listed(y: Tensor, first: (Tensor, [Tensor; 2]), second: (Tensor, [Tensor; 2])) -> Vec<Tensor> {
    [y, first.0, second.0].into_iter().chain(first.1).chain(second.1).collect()
}

#[track_caller]
fn assert_agree(found: &[Tensor], expected: &[Tensor], way: &str, seed: u64) -> Result<()> {
    assert_eq!(found.len(), expected.len());
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        let is_close = tf::less_equal(tf::abs(found - expected), (tf::abs(expected) + 1) * 1e-10);
        let agrees = found.dims()? == expected.dims()? && tf::reduce_all(is_close, ..).scalar()?;
        assert!(agrees, "seed {seed}, {way}, result {index}: {found} for {expected}");
    }
    Ok(())
}

#[test]
fn every_way_of_running_a_program_gives_the_same_values_and_derivatives() -> Result<()> {
    let mut curved = 0;
    for seed in 0..150 {
        let statements = block(&mut Dice(seed), 0);
        let program =
            |x: Tensor, variables: &[Variable]| run(&statements, vec![tf::cos(&x), x], variables);
        let draw = |shape: &[u64], part| {
            tf::random::stateless_normal(shape, [seed, part], 0, 1, DType::F64)
        };
        let (x, any_batch) =
            (draw(&[1 + seed % 3, 3], 0), || [TensorSpec::new(DType::F64, [-1, 3])]);
        // Each way starts from fresh variables, and their last values are compared too.
        let outcome = |way: &dyn Fn(&[Variable; 2]) -> Result<Vec<Tensor>>| {
            let variables = new_variables()?;
            Ok::<_, tf::Error>(
                [way(&variables)?, variables.iter().map(Variable::value).collect()].concat(),
            )
        };
        let eager = outcome(&|w| derivatives(|x| program(x, w), x.clone(), w))?;
        curved += usize::from(tf::reduce_any(tf::not_equal(&eager[2], 0), ..).scalar::<bool>()?);

        let whole = |w: &[Variable; 2]| {
            let f = tf::function(|(x, w): (Tensor, [Variable; 2])| {
                derivatives(|x| program(x, &w), x, &w)
            });
            f.input_signature(any_batch()).call((x.clone(), w.clone()))
        };
        assert_agree(&outcome(&whole)?, &eager, "traced whole", seed)?;
        assert_agree(&without_passes(|| outcome(&whole))?, &eager, "without passes", seed)?;
        let called = |w: &[Variable; 2]| {
            let f = tf::function(|x| program(x, w)).input_signature(any_batch());
            derivatives(|x| f.call(x), x.clone(), w)
        };
        let for_these_sizes =
            |w: &[Variable; 2]| tf::function(|x| derivatives(|x| program(x, w), x, w)).call(&x);
        assert_agree(&outcome(&for_these_sizes)?, &eager, "traced for these sizes", seed)?;
        assert_agree(&outcome(&called)?, &eager, "called under a tape", seed)?;

        // Each use takes a variable from the first pair or from the second, which are the same.
        let passed_twice = |w: &[Variable; 2]| {
            let f = tf::function(|(x, w, again): (Tensor, [Variable; 2], [Variable; 2])| {
                derivatives(|x| program(x, &[w.clone(), again].concat()), x, &w)
            });
            f.call((x.clone(), w.clone(), w.clone()))
        };
        assert_agree(&outcome(&passed_twice)?, &eager, "passed twice", seed)?;
        let passed_and_captured = |captured: &[Variable; 2]| {
            let f = tf::function(|(x, w): (Tensor, [Variable; 2])| {
                let sources = if seed % 2 == 0 { &w } else { captured };
                derivatives(|x| program(x, &[w.clone(), captured.clone()].concat()), x, sources)
            });
            // The trace for other variables must not serve these.
            let initial = captured.each_ref().map(Variable::value);
            f.call((x.clone(), new_variables()?))?;
            captured.iter().zip(initial).try_for_each(|(w, value)| w.assign(value))?;
            f.call((x.clone(), captured.clone()))
        };
        assert_agree(&outcome(&passed_and_captured)?, &eager, "passed and captured", seed)?;

        let graph = Graph::new();
        let (input, fetches) = graph.build(|| {
            let (input, variables) = (tf::placeholder("x", DType::F64, [-1, 3]), new_variables()?);
            let mut y = None;
            let effects =
                tf::group(|| program(input.clone(), &variables).map(|result| y = Some(result)))?;
            let (y, sources) = (y.unwrap(), tf::or_zeros((&input, &variables)));
            let first = tf::gradients(&y, sources)?;
            let second = tf::gradients(squares(&first), sources)?;
            Ok((input.clone(), (effects, listed(y, first, second), variables.to_vec())))
        })?;
        let session = Session::new(&graph);
        session.run(graph.global_variables_initializer(), &[])?;
        let ((), results, variables) = session.run(&fetches, &[(&input, &x)])?;
        assert_agree(&[results, variables].concat(), &eager, "in a session", seed)?;

        // A batch of examples, with the tapes inside the map and then around it.
        let examples = tf::stack([x.clone(), draw(&[1 + seed % 3, 3], 4), &x * 0.5], 0);
        let one_by_one = |each: &dyn Fn(Tensor) -> Result<Vec<Tensor>>, examples: Tensor| {
            let all =
                tf::unstack(examples, 3, 0).into_iter().map(each).collect::<Result<Vec<_>>>()?;
            Ok((0..all[0].len())
                .map(|place| tf::stack(all.iter().map(|own| &own[place]), 0))
                .collect())
        };
        let batched = |each: &dyn Fn(Tensor) -> Result<Vec<Tensor>>, examples| {
            tf::vectorized_map(each, examples)
        };
        type Map<'a> =
            &'a dyn Fn(&dyn Fn(Tensor) -> Result<Vec<Tensor>>, Tensor) -> Result<Vec<Tensor>>;
        let inside = |map: Map| {
            outcome(&|w| map(&|x| derivatives(|x| program(x, w), x, w), examples.clone()))
        };
        assert_agree(&inside(&batched)?, &inside(&one_by_one)?, "batched", seed)?;
        let around = |map: Map, examples: Tensor, w: &[Variable; 2]| {
            derivatives(|all| Ok(map(&|x| Ok(vec![program(x, w)?]), all)?.remove(0)), examples, w)
        };
        let expected = outcome(&|w| around(&one_by_one, examples.clone(), w))?;
        assert_agree(
            &outcome(&|w| around(&batched, examples.clone(), w))?,
            &expected,
            "batched under a tape",
            seed,
        )?;
        let compiled = |w: &[Variable; 2]| {
            let any_size = [TensorSpec::new(DType::F64, [-1, -1, 3])];
            tf::function(|all| around(&batched, all, w))
                .input_signature(any_size)
                .call(examples.clone())
        };
        assert_agree(&outcome(&compiled)?, &expected, "batched and compiled", seed)?;

        // The derivative along a direction is the gradient's product with it.
        let tangents = [draw(&[1 + seed % 3, 3], 1), draw(&[1, 3], 2), draw(&[1, 1], 3)];
        let along = [&eager[1], &eager[3], &eager[4]]
            .into_iter()
            .zip(&tangents)
            .map(|(g, t)| tf::reduce_sum(g * t, ..));
        let along = [tf::add_n(along)];
        let forward = |x: Tensor, w: &[Variable; 2]| {
            let forward = ForwardAccumulator::new((&x, w), &tangents)?;
            Ok(vec![tf::reduce_sum(forward.jvp(tf::or_zeros(program(x.clone(), w)?))?, ..)])
        };
        assert_agree(&forward(x.clone(), &new_variables()?)?, &along, "forward", seed)?;
        let w = new_variables()?;
        let (call, accumulator) =
            (tf::function(|x| program(x, &w)), ForwardAccumulator::new((&x, &w), &tangents)?);
        let tangent = tf::reduce_sum(accumulator.jvp(tf::or_zeros(call.call(&x)?))?, ..);
        drop(accumulator);
        assert_agree(&[tangent], &along, "forward through a call", seed)?;
        let traced = tf::function(|(x, w): (Tensor, [Variable; 2])| forward(x, &w))
            .input_signature(any_batch());
        assert_agree(
            &traced.call((x.clone(), new_variables()?))?,
            &along,
            "forward and traced",
            seed,
        )?;
    }
    assert!(curved > 100, "only {curved} programs have a second derivative");
    Ok(())
}

/// Each takes a batch of rows, a square weight and an earlier batch.
const LAYERS: [fn(Tensor, &Variable, &Tensor) -> Tensor; 10] = [
    |x, w, _| tf::tanh(tf::matmul(x, w)),
    |x, w, earlier| tf::matmul(tf::sin(x), w) + earlier,
    |x, w, _| tf::nn::layer_norm(x, w.value().slice(tf::s![0]), w.value().slice(tf::s![1]), 0.1),
    |x, _, earlier| tf::select(tf::less(&x, earlier), tf::nn::softmax(&x, -1), x * 0.5),
    |x, w, earlier| {
        let gates = tf::matmul(tf::concat([earlier, &x], 1), tf::tile(w, [2, 2]) * 0.5);
        tf::split(gates, 2, 1).into_iter().map(tf::sigmoid).fold(x, |x, gate| x * gate)
    },
    |x, _, _| &x - tf::reduce_mean(&x, 0),
    |x, _, earlier| x + tf::reduce_sum(earlier, tf::keep_dims(1)) * 0.1,
    |x, w, _| tf::transpose(tf::matmul(w, tf::transpose(x, [1, 0])), [1, 0]),
    |x, _, _| tf::reshape(tf::nn::softmax(tf::reshape(&x, [-1, 4]), 1), x.dynamic_shape()),
    |x, _, earlier| tf::reverse(x, 0) * tf::cos(earlier),
];

/// Batches that are long enough to be cut into chunks, and so short that products are stacked.
#[test]
fn the_passes_change_no_result_of_a_random_network() -> Result<()> {
    for seed in 0..40 {
        let mut dice = Dice(seed);
        let layers: Vec<_> = (0..3 + dice.below(6))
            .map(|_| [dice.below(LAYERS.len()), dice.below(2), dice.below(50)])
            .collect();
        let draw = |shape: [u64; 2], part, scale| {
            tf::random::stateless_normal(shape, [seed, part], 0, scale, DType::F64)
        };
        let x = draw([[5, 601, 1024, 2310][dice.below(4)], 16], 0, 1.0);
        let weights =
            [Variable::new(draw([16, 16], 1, 0.3))?, Variable::new(draw([16, 16], 2, 0.3))?];
        let network = |x: Tensor| {
            let mut values = vec![LAYERS[0](x, &weights[0], &tf::constant(0))];
            for &[layer, weight, earlier] in &layers {
                let (last, earlier) =
                    (values[values.len() - 1].clone(), &values[earlier % values.len()]);
                values.push(LAYERS[layer](last, &weights[weight], earlier));
            }
            Ok(tf::reduce_mean(tf::square(values.pop().unwrap()), ..))
        };
        let step = tf::function(|x: Tensor| derivatives(network, x, &weights));
        let expected = without_passes(|| step.call(x.clone()))?;
        assert_agree(&step.call(x)?, &expected, "with passes", seed)?;
    }
    Ok(())
}
