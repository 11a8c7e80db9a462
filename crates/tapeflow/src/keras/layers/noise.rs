//! Dropout and noise, which act only in training.

use super::layout::Layout;
use crate::engine::error::ensure;
use crate::engine::random::dropout::{check_rate, drop_out};
use crate::engine::random::stream::Stream;
use crate::keras::builder::{Builder, Class, giving};
use crate::keras::unit::Apply;
use crate::random::Generator;
use crate::{Dim, DynamicShape, Result, Tensor, greater_equal, ones, select};

pub(super) const CLASSES: &[Class] = &[
    Class::new("Dropout", "rate noise_shape seed", dropout).passing_masks(),
    Class::new(
        "SpatialDropout1D SpatialDropout2D SpatialDropout3D",
        "rate noise_shape seed data_format",
        |builder| {
            let mut sizes = vec![Some(1); builder.rank() + 2];
            let channels =
                Layout::of(&builder.options)?.channel_axis().rem_euclid(sizes.len() as i64);
            (sizes[0], sizes[channels as usize]) = (None, None);
            dropout_in_shape(builder, "rate", Some(sizes))
        },
    )
    .passing_masks(),
    Class::new("StochasticDepth", "drop_path_rate", |builder| {
        let mut sizes = vec![Some(1); builder.shape()?.rank().max(1)];
        sizes[0] = None;
        dropout_in_shape(builder, "drop_path_rate", Some(sizes))
    }),
    Class::new("AlphaDropout", "rate noise_shape seed", alpha_dropout).passing_masks(),
    Class::new("GaussianDropout", "rate seed", |builder| {
        let rate = rate(builder, "rate")?;
        let deviation = (rate / (1.0 - rate)).sqrt();
        in_training(builder, move |x, noise| {
            Ok(noise.normal(x.dynamic_shape(), 1, deviation, x.dtype()) * x)
        })
    })
    .passing_masks(),
    Class::new("GaussianNoise", "stddev seed", |builder| {
        let deviation: f64 = builder.options.get("stddev")?;
        in_training(builder, move |x, noise| {
            Ok(noise.normal(x.dynamic_shape(), 0, deviation, x.dtype()) + x)
        })
    })
    .passing_masks(),
];

/// A layer that passes its input on, except in training.
pub(super) fn in_training(
    builder: &mut Builder,
    change: impl Fn(Tensor, &Generator) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Apply> {
    let generator = builder.generator()?;
    giving(
        move |call| {
            if call.is_training { change(call.floats()?, &generator) } else { call.floats() }
        },
    )
}

pub(super) fn rate(builder: &Builder, name: &str) -> Result<f64> {
    let rate = builder.options.or(name, 0.0)?;
    check_rate(rate).map(|()| rate)
}

pub(super) fn dropped(x: Tensor, rate: f64, generator: &Generator) -> Tensor {
    drop_out(x, rate, Stream::Of(generator.state()))
}

/// The shape of the noise for `x`. Where it gives no size, it has the input's.
fn noise_shape(x: &Tensor, sizes: Option<&[Option<usize>]>) -> Result<DynamicShape> {
    let Some(sizes) = sizes else { return Ok(x.dynamic_shape()) };
    ensure!(sizes.len() <= x.rank()?, Shape, "the noise has more axes than the input");
    let size = |(axis, size): (isize, &Option<usize>)| size.map_or(x.dim(axis), Dim::from);
    Ok((-(sizes.len() as isize)..).zip(sizes).map(size).collect())
}

fn dropout(builder: &mut Builder) -> Result<Apply> {
    dropout_in_shape(builder, "rate", builder.options.get("noise_shape")?)
}

fn dropout_in_shape(
    builder: &mut Builder,
    option: &str,
    sizes: Option<Vec<Option<usize>>>,
) -> Result<Apply> {
    let rate = rate(builder, option)?;
    in_training(builder, move |x, generator| match sizes {
        None => Ok(dropped(x, rate, generator)),
        Some(_) => {
            Ok(dropped(ones(noise_shape(&x, sizes.as_deref())?, x.dtype()), rate, generator) * x)
        }
    })
}

/// Dropped units take the value at which SELU saturates, and the mean and the variance are kept.
fn alpha_dropout(builder: &mut Builder) -> Result<Apply> {
    const FLOOR: f64 = -1.758_099_340_847_376_6;
    let rate = rate(builder, "rate")?;
    let sizes = builder.options.get::<Option<Vec<Option<usize>>>>("noise_shape")?;
    let scale = ((1.0 - rate) * (1.0 + rate * FLOOR * FLOOR)).powf(-0.5);
    in_training(builder, move |x, generator| {
        let draws = generator.uniform(noise_shape(&x, sizes.as_deref())?, 0, 1, x.dtype());
        Ok((select(greater_equal(draws, rate), x, FLOOR) - FLOOR * rate) * scale)
    })
}
