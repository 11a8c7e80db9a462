//! Random changes that mix images with each other, or that mix other changes.
//!
//! Within a model they see no labels, so in Keras too only the images are mixed.

use serde_json::json;

use super::colour::{brightness, contrast, degeneration, posterization, sharpness, solarization};
use super::effect::{Effect, Recipe, Span, effect, extent, in_training, places};
use super::geometry::{rotation, shear, translation};
use super::histograms::{auto_contrast, equalization};
use crate::engine::error::ensure;
use crate::engine::random::choices::shuffled;
use crate::engine::random::gamma::gamma;
use crate::engine::random::stream::Stream;
use crate::engine::tensor::like;
use crate::keras::builder::Class;
use crate::keras::config::options::Options;
use crate::random::Generator;
use crate::{
    DType, Dim, GatherOptions, Result, Tensor, add_n, cast, concat, equal, floor, gather,
    gather_with, keep_dims,
};
use crate::{
    greater_equal, less, logical_and, minimum, reduce_sum, reshape, round, s, select, sqrt,
};

pub(in super::super) const CLASSES: &[Class] = &[
    Class::new("MixUp", "alpha seed data_format", |builder| in_training(builder, mix_up)),
    Class::new("CutMix", "factor seed data_format", |builder| in_training(builder, cut_mix)),
    Class::new("Mosaic", "offset seed bounding_box_format data_format", |builder| {
        in_training(builder, mosaic)
    }),
    Class::new(
        "RandomErasing",
        "factor scale fill_value value_range seed data_format",
        |builder| in_training(builder, erasing),
    ),
    Class::new(
        "RandAugment",
        "value_range num_ops factor interpolation seed data_format",
        |builder| in_training(builder, rand_augment),
    ),
    Class::new(
        "AugMix",
        "value_range num_chains chain_depth factor alpha all_ops interpolation seed data_format",
        |builder| in_training(builder, aug_mix),
    ),
];

/// The most changes that one layer applies. Each computes all that it might choose.
const MAX_CHANGES: usize = 64;

/// `count` shares that add up to 1 for each of `rows`, as `[rows, count]`.
fn dirichlet(rows: Dim, count: usize, alpha: Tensor, generator: &Generator) -> Result<Tensor> {
    let draws =
        gamma(Stream::Of(generator.state()), [rows, count.into()].into(), cast(alpha, DType::F64))?
            + 1e-300;
    Ok(&draws / reduce_sum(&draws, keep_dims(1)))
}

/// A share for each of `images`, from the symmetric beta distribution.
fn beta(images: &Tensor, alpha: Tensor, generator: &Generator) -> Result<Tensor> {
    let shares = dirichlet(images.dim(0), 2, alpha, generator)?.slice(s![.., 0]);
    Ok(reshape(cast(shares, images.dtype()), [-1, 1, 1, 1]))
}

fn others(images: &Tensor, generator: &Generator) -> Tensor {
    let order = crate::engine::ops::create::iota(&images.dim(0));
    gather(images, shuffled(Stream::Of(generator.state()), order), 0)
}

/// The flags of a box in each of `images`, whose sides are these shares of its height and width.
fn boxes(images: &Tensor, shares: [Tensor; 2], generator: &Generator) -> Tensor {
    let [down, across] = [1, 2].map(|axis| {
        let (len, places) = (extent(images, axis as isize), places(images, axis));
        let side = &shares[axis - 1] * &len;
        let start = Span::up_to(1.0).draw(images, generator) * (len - &side);
        logical_and(greater_equal(&places, &start), less(places, start + side))
    });
    logical_and(down, across)
}

fn mix_up(options: &Options) -> Result<Effect> {
    let alpha = options.or("alpha", 0.2)?;
    effect(move |x, generator| {
        let other = others(&x, generator);
        Ok((&x - &other) * beta(&x, like(alpha, DType::F64), generator)? + other)
    })
}

fn cut_mix(options: &Options) -> Result<Effect> {
    let alpha = Span::of(options, "factor", Span::up_to)?;
    effect(move |x, generator| {
        let alpha = generator.uniform([0; 0], 0, 1, DType::F64) * alpha.width() + (alpha.0 + 1e-6);
        let side = sqrt(1 - beta(&x, alpha, generator)?);
        Ok(select(boxes(&x, [side.clone(), side], generator), others(&x, generator), x))
    })
}

/// A window on a square of four images, of which the image itself is at the top left.
fn mosaic(options: &Options) -> Result<Effect> {
    let offset = Span::of(options, "offset", Span::up_to)?;
    effect(move |x, generator| {
        let any = || {
            let picks = Span::up_to(1.0).draw(&x, generator) * extent(&x, 0);
            gather(&x, cast(reshape(minimum(picks, extent(&x, 0) - 1), [-1]), DType::I64), 0)
        };
        let square = concat([concat([x.clone(), any()], 2), concat([any(), any()], 2)], 1);
        Ok([1, 2].into_iter().fold(square, |square, axis| {
            let len = extent(&x, axis as isize);
            let cells = places(&x, axis) + &len - round(offset.draw(&x, generator) * &len);
            let cells = reshape(cast(cells, DType::I64), [x.dim(0), x.dim(axis as isize)]);
            gather_with(square, cells, GatherOptions::default().batch_dims(1).axis(axis as isize))
        }))
    })
}

fn erasing(options: &Options) -> Result<Effect> {
    let [chance, area] = ["factor", "scale"].map(|name| Span::of(options, name, Span::up_to));
    let (values, chance, area) = (Span::of_values(options)?, chance?, area?);
    let fill = options.get::<Option<Vec<f64>>>("fill_value")?;
    effect(move |x, generator| {
        let fill = match &fill {
            Some(colour) => like(colour.clone(), x.dtype()),
            None => generator.normal(x.dynamic_shape(), 0, 1, x.dtype()) * values.1,
        };
        let sides = [(); 2].map(|()| sqrt(area.draw(&x, generator)));
        let erased = select(boxes(&x, sides, generator), values.clip(fill), &x);
        Ok(chance.sometimes(erased, x, generator))
    })
}

/// The changes that a policy chooses from, all as strong as its `factor`.
fn repertoire(options: &Options, has_all: bool) -> Result<Vec<Effect>> {
    let Span(low, high) = Span::of(options, "factor", Span::up_to)?;
    let mut common = options.clone();
    let factors = ["", "x_", "y_", "height_", "width_", "addition_", "threshold_"];
    common.0.extend(factors.map(|prefix| (format!("{prefix}factor"), json!([low, high]))));
    let mut of_bits = common.clone();
    of_bits.0.insert("factor".to_owned(), (8.0 * high).floor().max(1.0).into());
    let first: [Recipe; 6] =
        [shear, translation, rotation, solarization, auto_contrast, equalization];
    let more: [Recipe; 4] = [brightness, degeneration, contrast, sharpness];
    let recipes = first.into_iter().chain(more.into_iter().filter(|_| has_all));
    recipes.map(|recipe| recipe(&common)).chain([posterization(&of_bits)]).collect()
}

/// Applies `count` changes, each to the whole batch. A choice past the last of `effects` changes
/// nothing.
fn chain(
    x: Tensor,
    effects: &[Effect],
    [count, choices]: [usize; 2],
    generator: &Generator,
) -> Result<Tensor> {
    (0..count).try_fold(x, |x, _| {
        let choice = floor(generator.uniform([0; 0], 0, choices, DType::F32));
        effects.iter().enumerate().try_fold(x.clone(), |chosen, (index, effect)| {
            Ok(select(equal(&choice, index), effect(x.clone(), generator)?, chosen))
        })
    })
}

fn rand_augment(options: &Options) -> Result<Effect> {
    let (effects, count) = (repertoire(options, true)?, options.or("num_ops", 2)?);
    ensure!(count <= MAX_CHANGES, TooLarge, "a layer applies at most {MAX_CHANGES} changes");
    effect(move |x, generator| chain(x, &effects, [count, effects.len()], generator))
}

fn aug_mix(options: &Options) -> Result<Effect> {
    let (effects, values) =
        (repertoire(options, options.or("all_ops", true)?)?, Span::of_values(options)?);
    let (chains, depth, alpha) =
        (options.size("num_chains")?, options.size("chain_depth")?, options.or("alpha", 1.0)?);
    ensure!(
        chains * depth <= MAX_CHANGES,
        TooLarge,
        "a layer applies at most {MAX_CHANGES} changes"
    );
    effect(move |x, generator| {
        let shares = |count| {
            dirichlet(1.into(), count, like(alpha, DType::F64), generator)
                .map(|all| cast(all, x.dtype()))
        };
        let (of_chains, kept) = (shares(chains)?, shares(2)?.slice(s![0, 0]));
        let changed = (0..chains).map(|index| {
            Ok(chain(x.clone(), &effects, [depth, effects.len() + 1], generator)?
                * of_chains.slice(s![0, index]))
        });
        let changed = add_n(changed.collect::<Result<Vec<_>>>()?);
        Ok(values.clip((&x - &changed) * kept + changed))
    })
}
