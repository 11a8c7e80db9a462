use tapeflow_kernels::buffer::Buffer;
use tapeflow_kernels::conv::Band;
use tapeflow_kernels::depthwise::Depthwise;
use tapeflow_kernels::epilogue::Output;
use tapeflow_kernels::window::{Slide, Window};
use tapeflow_kernels::{conv, pooling};

use crate::epilogues::Everything;
use crate::{Dice, assert_close, stale, use_three_threads};

fn windows(dice: &mut Dice) -> Vec<Window> {
    let mut slide = |sizes: &[usize]| {
        let (input, taps) = (dice.pick(sizes), dice.pick(&[1, 2, 3, 5]));
        let (stride, dilation) = (dice.pick(&[1, 1, 2, 3]), dice.pick(&[1, 1, 2]));
        let (padding, after) = (dice.below(taps), dice.below(taps));
        let room = (input + padding + after).checked_sub((taps - 1) * dilation + 1);
        let output = room.map_or(0, |room| room / stride + 1);
        Slide { input, output, taps, stride, dilation, padding }
    };
    let channels = [1, 3, 8, 43, 83].into_iter().cycle();
    let window = |(index, channels): (usize, usize)| {
        let sizes: &[usize] = if index < 10 { &[23, 29] } else { &[1, 2, 5, 8] };
        Window { batch: [5, 1, 2][index % 3], down: slide(sizes), across: slide(sizes), channels }
    };
    (0..120).zip(channels).map(window).collect()
}

/// For each stop, the taps that fall inside the image, as `(tap, pixel)`.
fn patches(window: &Window) -> Vec<Vec<(usize, usize)>> {
    let cell = |slide: Slide, stop: usize, tap: usize| {
        let cell = (stop * slide.stride + tap * slide.dilation).checked_sub(slide.padding);
        cell.filter(|&cell| cell < slide.input)
    };
    let Window { batch, down, across, .. } = *window;
    let patch = |stop: usize| {
        let (image, y, x) = (
            stop / across.output / down.output,
            stop / across.output % down.output,
            stop % across.output,
        );
        let tap = |tap: usize| {
            let (row, col) =
                (cell(down, y, tap / across.taps)?, cell(across, x, tap % across.taps)?);
            Some((tap, (image * down.input + row) * across.input + col))
        };
        (0..down.taps * across.taps).filter_map(tap).collect()
    };
    (0..batch * down.output * across.output).map(patch).collect()
}

fn input_len(window: &Window) -> usize {
    window.batch * window.down.input * window.across.input * window.channels
}

/// The windows that have methods of their own: 3×3 and 1×1, with a stride of 1.
fn common_windows(dice: &mut Dice) -> Vec<Window> {
    let window = |index: usize| {
        let taps = [3, 3, 3, 1][index % 4];
        let [down, across] = [0; 2].map(|_| {
            let (input, padding, after) =
                (dice.pick(&[11, 12, 17]), dice.below(taps), dice.below(taps));
            let output = input + padding + after + 1 - taps;
            Slide { input, output, taps, stride: 1, dilation: 1, padding }
        });
        Window { batch: dice.pick(&[1, 2, 7]), down, across, channels: dice.pick(&[16, 21, 70]) }
    };
    (0..24).map(window).collect()
}

/// A slide with Keras's `same` padding.
fn same(input: usize, taps: usize, stride: usize) -> Slide {
    let output = input.div_ceil(stride);
    let padding = ((output - 1) * stride + taps).saturating_sub(input) / 2;
    Slide { input, output, taps, stride, dilation: 1, padding }
}

/// One of the windows that networks use for depthwise filters.
fn square_window(dice: &mut Dice) -> Window {
    let (taps, stride) = (dice.pick(&[3, 5, 7]), dice.pick(&[1, 1, 2]));
    let [down, across] = [0; 2].map(|_| same(dice.pick(&[3, 5, 10, 21]), taps, stride));
    Window { batch: dice.pick(&[1, 3]), down, across, channels: dice.pick(&[8, 24, 37, 96]) }
}

#[test]
fn convolution_and_both_its_gradients_are_exact() {
    use_three_threads();
    let mut dice = Dice(10);
    let any = windows(&mut dice).into_iter().map(|window| (window, [1, 7, 35]));
    let common = common_windows(&mut dice).into_iter().map(|window| (window, [16, 35, 67]));
    // So many pairs of channels are transformed a block at a time.
    let wide = [(130, 150), (270, 70)].map(|(channels, features)| {
        let side = same(7, 3, 1);
        (Window { batch: 2, down: side, across: side, channels }, [features; 3])
    });
    for (window, features) in any.chain(common).chain(wide) {
        let (patches, channels, features) =
            (patches(&window), window.channels, dice.pick(&features));
        let images = dice.whole(input_len(&window));
        let filters = dice.whole(window.down.taps * window.across.taps * channels * features);
        let dy = dice.whole(patches.len() * features);

        let mut expected = [dy.len(), images.len(), filters.len()].map(|len| vec![0.0; len]);
        for (stop, patch) in patches.iter().enumerate() {
            for &(tap, pixel) in patch {
                for (channel, feature) in
                    (0..channels * features).map(|i| (i / features, i % features))
                {
                    let (x, y) = (pixel * channels + channel, stop * features + feature);
                    let w = (tap * channels + channel) * features + feature;
                    expected[0][y] += images[x] * filters[w];
                    expected[1][x] += dy[y] * filters[w];
                    expected[2][w] += dy[y] * images[x];
                }
            }
        }

        let epilogue = Everything::new(&mut dice, patches.len(), features);
        epilogue.apply_naively(&mut expected[0]);

        // The first round leaves a note in the memo, the second fills it, and the third reads it.
        let owner = Buffer::new(0).unwrap();
        for _ in 0..3 {
            let mut found = [dy.len(), images.len(), filters.len()].map(stale);
            let filters = (&filters[..], Some(owner.memo()));
            epilogue.with(|steps| {
                conv::conv2d(&images, filters, &window, Output::new(&mut found[0], steps)).unwrap();
            });
            conv::input_gradient(&dy, filters, &window, &mut found[1]).unwrap();
            conv::filter_gradient(&images, &dy, &window, &mut found[2]).unwrap();
            assert!(found == expected, "{window:?}");
        }
    }
}

#[test]
fn pooling_ignores_padding_and_favours_the_first_maximum() {
    use_three_threads();
    let mut dice = Dice(11);
    for window in windows(&mut dice) {
        let (patches, channels) = (patches(&window), window.channels);
        if patches.iter().any(Vec::is_empty) {
            continue;
        }
        let (images, values) = (dice.whole(input_len(&window)), dice.whole(input_len(&window)));
        let dy = dice.whole(patches.len() * channels);

        let lens = [dy.len(), dy.len(), images.len(), dy.len(), images.len()];
        let mut expected = lens.map(|len| vec![0.0f64; len]);
        let [max, picked, max_gradient, mean, mean_gradient] = &mut expected;
        for (at, &dy) in dy.iter().enumerate() {
            let cells: Vec<_> =
                patches[at / channels].iter().map(|tap| tap.1 * channels + at % channels).collect();
            let winner =
                *cells.iter().rev().max_by(|&&a, &&b| images[a].total_cmp(&images[b])).unwrap();
            (max[at], picked[at]) = (images[winner].into(), values[winner].into());
            max_gradient[winner] += f64::from(dy);
            for &cell in &cells {
                mean[at] += f64::from(images[cell]) / cells.len() as f64;
                mean_gradient[cell] += f64::from(dy) / cells.len() as f64;
            }
        }

        let mut found = lens.map(stale);
        pooling::max(&images, &window, &mut found[0]);
        pooling::pick_at_max(&images, &values, &window, &mut found[1]);
        pooling::max_gradient(&images, &dy, &window, &mut found[2]);
        pooling::average(&images, &window, &mut found[3]);
        pooling::average_gradient(&dy, &window, &mut found[4]);
        found
            .iter()
            .zip(&expected)
            .for_each(|(found, expected)| assert_close(found, expected, 1e-6));
    }
}

#[test]
fn depthwise_convolution_and_both_its_gradients_are_exact() {
    use_three_threads();
    let mut dice = Dice(12);
    let mut all = windows(&mut dice);
    all.extend((0..40).map(|_| square_window(&mut dice)));
    for window in all {
        let (patches, channels) = (patches(&window), window.channels);
        let images = dice.whole(input_len(&window));
        let filters = dice.whole(window.down.taps * window.across.taps * channels);
        let dy = dice.whole(patches.len() * channels);
        let mut expected = [dy.len(), images.len(), filters.len()].map(|len| vec![0.0; len]);
        for (stop, patch) in patches.iter().enumerate() {
            for (&(tap, pixel), channel) in
                patch.iter().flat_map(|tap| (0..channels).map(move |channel| (tap, channel)))
            {
                let [y, x, w] = [stop, pixel, tap].map(|place| place * channels + channel);
                expected[0][y] += images[x] * filters[w];
                expected[1][x] += dy[y] * filters[w];
                expected[2][w] += images[x] * dy[y];
            }
        }
        let mut found = [dy.len(), images.len(), filters.len()].map(stale);
        let epilogue = Everything::new(&mut dice, patches.len(), channels);
        epilogue.apply_naively(&mut expected[0]);
        epilogue.with(|steps| {
            f32::conv2d(&images, &filters, &window, Output::new(&mut found[0], steps))
        });
        f32::input_gradient(&dy, &filters, &window, &mut found[1]);
        f32::filter_gradient(&images, &dy, &window, &mut found[2]).unwrap();
        assert_eq!(found, expected, "{window:?}");
    }
}

#[test]
fn convolutions_in_bands_give_what_they_do_in_turn() {
    use_three_threads();
    let mut dice = Dice(13);
    for _ in 0..12 {
        // Lines this long make bands of a few lines.
        let (batch, mut sides, channels) = (dice.pick(&[1, 2, 7]), [dice.pick(&[9, 23]), 50], 300);
        let windows = [0; 3].map(|_| {
            let (taps, stride) = (dice.pick(&[1, 3, 5]), dice.pick(&[1, 1, 2, 3]));
            let [down, across] = [same(sides[0], taps, stride), same(sides[1], taps.min(3), 1)];
            sides = [down.output, across.output];
            Window { batch, down, across, channels }
        });
        let filters =
            windows.map(|window| dice.whole(window.down.taps * window.across.taps * channels));
        let images = dice.whole(input_len(&windows[0]));
        let convolve = |Band { stage, window, input, out, first_pixel }: Band<f32>| {
            f32::conv2d(input, &filters[stage], &window, (&mut *out).into());
            let pixels = out.chunks_exact_mut(channels).zip(first_pixel..);
            pixels.for_each(|(pixel, number)| pixel[0] += (number % 7) as f32);
            Ok::<_, ()>(())
        };
        let expected =
            windows.iter().enumerate().fold(images.clone(), |input, (stage, &window)| {
                let mut out = stale(batch * window.down.output * window.across.output * channels);
                convolve(Band { stage, window, input: &input, out: &mut out, first_pixel: 0 })
                    .unwrap();
                out
            });
        let mut found = stale(expected.len());
        conv::in_bands(&images, &windows, &convolve, &mut found).unwrap().unwrap();
        assert!(found == expected, "{windows:?}");
    }
}
