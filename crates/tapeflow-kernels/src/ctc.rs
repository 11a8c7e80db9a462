//! Connectionist temporal classification, for one sequence at a time.
//!
//! Each step of a sequence has a row of logarithms of probabilities, one for each class.

use std::collections::HashMap;

/// The logarithm of a probability of 0.
const NEVER: f64 = f64::NEG_INFINITY;

/// The logarithm of the sum of two probabilities, given theirs.
fn either(a: f64, b: f64) -> f64 {
    if a == NEVER || b == NEVER { a.max(b) } else { a.max(b) + (-(a - b).abs()).exp().ln_1p() }
}

/// Turns a row of logits into logarithms of probabilities.
pub fn normalize(logits: &mut [f64]) {
    let most = logits.iter().copied().fold(NEVER, f64::max);
    let total = most + logits.iter().map(|logit| (logit - most).exp()).sum::<f64>().ln();
    logits.iter_mut().for_each(|logit| *logit -= total);
}

/// The negative logarithm of the probability that `steps` spell `labels`, and its gradient for each
/// step's logits. Unless it `merges` repeats, each step that is no blank spells a label of its own.
pub fn loss(
    steps: &[Vec<f64>],
    labels: &[usize],
    blank: usize,
    merges: bool,
) -> (f64, Vec<Vec<f64>>) {
    // The states are the labels, with a blank before, between and after them.
    let mut states: Vec<_> = labels.iter().flat_map(|&label| [blank, label]).collect();
    states.push(blank);
    let forward = arrivals(steps.iter(), &states, blank, merges);
    let reversed: Vec<_> = states.iter().rev().copied().collect();
    let backward = arrivals(steps.iter().rev(), &reversed, blank, merges);
    let through = |step: usize, state: usize| {
        let rest = backward[steps.len() - 1 - step][states.len() - 1 - state];
        forward[step][state] + steps[step][states[state]] + rest
    };
    let total = match steps {
        [] => 0.0,
        _ => (0..states.len()).map(|state| through(0, state)).fold(NEVER, either),
    };
    let gradient = |step: usize| {
        let mut row: Vec<_> = steps[step].iter().map(|log| log.exp()).collect();
        for (state, &class) in states.iter().enumerate().filter(|_| total != NEVER) {
            row[class] -= (through(step, state) - total).exp();
        }
        row
    };
    (0.0 - total, (0..steps.len()).map(gradient).collect())
}

/// For each step and state, the logarithm of the probability that the steps before lead there.
fn arrivals<'a>(
    steps: impl Iterator<Item = &'a Vec<f64>>,
    states: &[usize],
    blank: usize,
    merges: bool,
) -> Vec<Vec<f64>> {
    let mut next: Vec<_> = (0..states.len()).map(|s| if s < 2 { 0.0 } else { NEVER }).collect();
    let step = |row: &Vec<f64>| {
        let left = |state: usize| next[state] + row[states[state]];
        let arrival = |(state, &class): (usize, &usize)| {
            let stays = (merges || class == blank).then_some(state);
            let may_skip = |&from: &usize| class != blank && !(merges && states[from] == class);
            let ways = [stays, state.checked_sub(1), state.checked_sub(2).filter(may_skip)];
            ways.into_iter().flatten().map(left).fold(NEVER, either)
        };
        let later = states.iter().enumerate().map(arrival).collect();
        std::mem::replace(&mut next, later)
    };
    steps.map(step).collect()
}

/// The logarithms of the probabilities that the steps so far spell a prefix.
#[derive(Clone, Copy)]
struct Odds {
    ending_in_blank: f64,
    ending_in_label: f64,
    total: f64,
}

const OUT: Odds = Odds { ending_in_blank: NEVER, ending_in_label: NEVER, total: NEVER };

/// Some labels, as a node of the tree of all that have been in the beam. The root has none.
struct Prefix {
    parent: usize,
    label: Option<usize>,
    before: Odds,
    now: Odds,
}

impl Prefix {
    /// The logarithm of the probability that `label` at this step would be a further one.
    fn lead_to(&self, label: usize) -> f64 {
        if self.label == Some(label) { self.before.ending_in_blank } else { self.before.total }
    }
}

/// The likeliest labellings that a beam of `width` finds, from the best, each with the logarithm of
/// its probability. The blank is the last class.
pub fn beam_search(steps: &[Vec<f64>], width: usize) -> Vec<(Vec<usize>, f64)> {
    let certain = Odds { ending_in_blank: 0.0, total: 0.0, ..OUT };
    let mut tree = vec![Prefix { parent: 0, label: None, before: OUT, now: certain }];
    let (mut children, mut beam) = (HashMap::new(), vec![0]);
    for (blank, labels) in steps.iter().filter_map(|row| row.split_last()) {
        let earlier = beam.clone();
        earlier.iter().for_each(|&node| tree[node].before = tree[node].now);
        for &node in &earlier {
            let Prefix { parent, label, before, .. } = tree[node];
            let ending_in_label = label.map_or(NEVER, |label| {
                let is_in_beam = tree[parent].now.total != NEVER;
                let grown = if is_in_beam { tree[parent].lead_to(label) } else { NEVER };
                either(before.ending_in_label, grown) + labels[label]
            });
            let ending_in_blank = before.total + blank;
            let total = either(ending_in_blank, ending_in_label);
            tree[node].now = Odds { ending_in_blank, ending_in_label, total };
        }
        beam.sort_by(|&a, &b| tree[b].now.total.total_cmp(&tree[a].now.total));

        let is_good = |tree: &[Prefix], beam: &[usize], total: f64| {
            total > beam.get(width - 1).map_or(NEVER, |&worst| tree[worst].now.total)
        };
        for parent in earlier {
            if !is_good(&tree, &beam, tree[parent].before.total) {
                continue;
            }
            for (label, log) in labels.iter().enumerate() {
                let known: Option<usize> = children.get(&(parent, label)).copied();
                if known.is_some_and(|child| tree[child].now.total != NEVER) {
                    continue;
                }
                let total = tree[parent].lead_to(label) + log;
                if !is_good(&tree, &beam, total) {
                    // A prefix that was pushed out, and cannot come back, grows no further.
                    known.into_iter().for_each(|child| tree[child].before = OUT);
                    continue;
                }
                let child = *children.entry((parent, label)).or_insert_with(|| {
                    tree.push(Prefix { parent, label: Some(label), before: OUT, now: OUT });
                    tree.len() - 1
                });
                beam.drain(beam.len().min(width - 1)..).for_each(|worst| tree[worst].now = OUT);
                tree[child].now = Odds { ending_in_label: total, total, ..OUT };
                beam.insert(beam.partition_point(|&own| tree[own].now.total >= total), child);
            }
        }
    }
    let labelling = |last: usize| {
        let path = std::iter::successors(Some(&tree[last]), |prefix| Some(&tree[prefix.parent]));
        let mut labels: Vec<_> = path.map_while(|prefix| prefix.label).collect();
        labels.reverse();
        (labels, tree[last].now.total)
    };
    beam.into_iter().map(labelling).collect()
}
