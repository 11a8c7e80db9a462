//! Changes to the values of an image's pixels.

use super::effect::{
    Effect, Recipe, Span, always, any_sign, blurred, effect, filtered, in_training,
};
use super::histograms::{adaptive_equalization, auto_contrast, equalization};
use crate::engine::error::ensure;
use crate::image::{hsv_to_rgb, rgb_to_grayscale, rgb_to_hsv};
use crate::keras::builder::Class;
use crate::keras::config::options::Options;
use crate::{Result, Tensor, clip_by_value, concat, constant, floor, keep_dims, less, math, pow};
use crate::{reduce_mean, select, split};

const USUAL: &str = "factor value_range seed data_format";

pub(in super::super) const CLASSES: &[Class] = &[
    Class::new("AutoContrast", "value_range data_format", |builder| always(builder, auto_contrast)),
    Class::new("Equalization", "value_range bins data_format", |builder| {
        in_training(builder, equalization)
    }),
    Class::new(
        "ContrastLimitedAdaptiveHistogramEqualization",
        "value_range clip_limit tile_grid_size data_format",
        |builder| always(builder, adaptive_equalization),
    ),
    Class::new("RandomBrightness", USUAL, |builder| in_training(builder, brightness)),
    Class::new("RandomContrast", USUAL, |builder| in_training(builder, contrast)),
    Class::new("RandomColorDegeneration", USUAL, |builder| in_training(builder, degeneration)),
    Class::new("RandomGrayscale", USUAL, |builder| in_training(builder, grayscale)),
    Class::new("RandomHue", USUAL, |builder| in_training(builder, hue)),
    Class::new("RandomInvert", USUAL, |builder| in_training(builder, inversion)),
    Class::new("RandomPosterization", USUAL, |builder| in_training(builder, posterization)),
    Class::new("RandomSaturation", USUAL, |builder| in_training(builder, saturation)),
    Class::new("RandomSharpness", USUAL, |builder| in_training(builder, sharpness)),
    Class::new(
        "RandomColorJitter",
        "value_range brightness_factor contrast_factor saturation_factor hue_factor seed data_format",
        |builder| in_training(builder, jitter),
    ),
    Class::new(
        "RandomGaussianBlur",
        "factor kernel_size sigma value_range seed data_format",
        |builder| in_training(builder, blur),
    ),
    Class::new(
        "Solarization",
        "addition_factor threshold_factor value_range seed data_format",
        |builder| in_training(builder, solarization),
    ),
];

/// The range of the values, and that of the option `factor`.
fn spans(options: &Options, of_one: fn(f64) -> Span) -> Result<(Span, Span)> {
    Ok((Span::of_values(options)?, Span::of(options, "factor", of_one)?))
}

pub(super) fn brightness(options: &Options) -> Result<Effect> {
    let (values, factor) = spans(options, Span::either_way)?;
    effect(move |x, generator| Ok(values.clip(factor.draw(&x, generator) * values.width() + x)))
}

pub(super) fn contrast(options: &Options) -> Result<Effect> {
    let (values, Span(less, more)) = spans(options, Span::up_to)?;
    effect(move |x, generator| {
        let (mean, factor) =
            (reduce_mean(&x, keep_dims([1, 2])), Span(1.0 - less, 1.0 + more).draw(&x, generator));
        Ok(values.clip((x - &mean) * factor + mean))
    })
}

fn grey(x: &Tensor) -> Tensor {
    if x.dim(3).known() == Some(1) { x.clone() } else { rgb_to_grayscale(x) }
}

pub(super) fn degeneration(options: &Options) -> Result<Effect> {
    let (values, factor) = spans(options, Span::either_way)?;
    effect(move |x, generator| Ok(values.clip((grey(&x) - &x) * factor.draw(&x, generator) + x)))
}

fn grayscale(options: &Options) -> Result<Effect> {
    let chance = Span::of(options, "factor", |chance| Span(chance, chance))?;
    effect(move |x, generator| Ok(chance.sometimes(grey(&x), x, generator)))
}

/// Changes the hue, or the saturation, by their number.
fn in_hsv(x: Tensor, channel: usize, change: impl FnOnce(&Tensor) -> Tensor) -> Tensor {
    let mut parts = split(rgb_to_hsv(x), 3, -1);
    parts[channel] = change(&parts[channel]);
    hsv_to_rgb(concat(parts, -1))
}

fn hue(options: &Options) -> Result<Effect> {
    let (values, factor) = spans(options, Span::up_to)?;
    effect(move |x, generator| {
        let turn = factor.draw(&x, generator) * any_sign(&x, generator) / 2;
        let turned = |x| in_hsv(x, 0, |hue| math::floormod(hue + turn, 1));
        values.rescaled(x, 1.0, |x| Ok(clip_by_value(turned(x), 0, 1)))
    })
}

fn saturation(options: &Options) -> Result<Effect> {
    let (values, factor) = spans(options, Span::either_way)?;
    effect(move |x, generator| {
        let factor = factor.draw(&x, generator);
        Ok(in_hsv(x, 1, |own| values.clip(own * &factor / (1 - &factor + 1e-7))))
    })
}

fn inversion(options: &Options) -> Result<Effect> {
    let (values, chance) = spans(options, Span::up_to)?;
    effect(move |x, generator| Ok(chance.sometimes(values.1 - &x, x, generator)))
}

/// Keeps some of the eight bits of each value.
pub(super) fn posterization(options: &Options) -> Result<Effect> {
    let (values, bits) = spans(options, |bits| Span(bits, bits))?;
    effect(move |x, generator| {
        let step = pow(2, 8 - floor(bits.draw(&x, generator)));
        values.rescaled(x, 255.0, |x| Ok(floor(x / &step) * step))
    })
}

pub(super) fn sharpness(options: &Options) -> Result<Effect> {
    let (values, factor) = spans(options, Span::up_to)?;
    effect(move |x, generator| {
        let smooth =
            filtered(&x, constant([[1.0, 1.0, 1.0], [1.0, 5.0, 1.0], [1.0, 1.0, 1.0]]) / 13);
        Ok(values.clip((smooth - &x) * (1 - factor.draw(&x, generator) * 2) + x))
    })
}

pub(super) fn solarization(options: &Options) -> Result<Effect> {
    let span =
        |name| Span::of(options, name, Span::up_to).map(|Span(low, high)| Span(low, high * 255.0));
    let (values, addition, threshold) =
        (Span::of_values(options)?, span("addition_factor")?, span("threshold_factor")?);
    effect(move |x, generator| {
        values.rescaled(x, 255.0, |x| {
            let raised = clip_by_value(addition.draw(&x, generator) + &x, 0, 255);
            Ok(select(less(&raised, threshold.draw(&x, generator)), &raised, 255 - &raised))
        })
    })
}

fn blur(options: &Options) -> Result<Effect> {
    let ((values, chance), deviation) =
        (spans(options, Span::up_to)?, Span::of(options, "sigma", Span::up_to)?);
    let sizes = options.sizes("kernel_size", 2, &[3])?;
    ensure!(sizes.iter().all(|&size| size <= 1 << 12), TooLarge, "the blur's kernel is too large");
    effect(move |x, generator| {
        let draw = || {
            generator.uniform([0; 0], 0, 1, x.dtype()) * deviation.width() + (deviation.0 + 1e-6)
        };
        let changed = blurred(&x, [sizes[0], sizes[1]], [draw(), draw()]);
        Ok(values.clip(chance.sometimes(changed, x, generator)))
    })
}

fn jitter(options: &Options) -> Result<Effect> {
    let recipes: [(_, Recipe); 4] = [
        ("brightness_factor", brightness),
        ("contrast_factor", contrast),
        ("saturation_factor", saturation),
        ("hue_factor", hue),
    ];
    let given = recipes.into_iter().filter(|(name, _)| !options.json(name).is_null());
    let effects = given.map(|(name, recipe)| {
        let mut own = options.clone();
        own.0.insert("factor".to_owned(), options.json(name).clone());
        recipe(&own)
    });
    let effects = effects.collect::<Result<Vec<_>>>()?;
    effect(move |x, generator| effects.iter().try_fold(x, |x, effect| effect(x, generator)))
}
