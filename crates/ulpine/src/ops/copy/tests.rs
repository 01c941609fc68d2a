//! Seeded layouts against index arithmetic, on each instruction set and on simulated GPUs.

use std::collections::BTreeSet;

use super::*;
use crate::simd::levels;
use crate::threads::Threads;
use crate::{Element, Layout};

/// Each element's offset, in row-major order.
fn offsets(layout: &Layout, first: usize) -> Vec<usize> {
    let along = |offsets: Vec<i64>, (size, stride): (usize, i64)| {
        offsets.iter().flat_map(|offset| (0..size as i64).map(move |index| offset + index * stride)).collect()
    };
    layout.axes().fold(vec![first as i64], along).into_iter().map(|offset| offset as usize).collect()
}

/// A layout, its first element's offset, and the length of its memory.
fn random_layout(random: &mut fastrand::Rng, shape: &[usize], is_source: bool) -> (Layout, usize, usize) {
    let mut order: Vec<_> = (0..shape.len()).rev().collect();
    let kept = random.usize(..2).min(order.len());
    random.shuffle(&mut order[kept..]);
    let is_tidy = random.bool();
    let mut quirk = |one_in: u8| !is_tidy && random.u8(..one_in) == 0;
    let margin = usize::from(quirk(3));
    let (mut strides, mut first, mut len) = (vec![0; shape.len()], margin, 1 + usize::from(quirk(4)));
    for axis in order {
        if is_source && quirk(6) {
            continue;
        }
        strides[axis] = if quirk(4) { -(len as i64) } else { len as i64 };
        first += if strides[axis] < 0 { len * (shape[axis] - 1) } else { 0 };
        len *= shape[axis] + usize::from(quirk(4));
    }
    (Layout::new(shape, &strides).unwrap(), first, len + margin)
}

fn random_shape(random: &mut fastrand::Rng, most: usize) -> Vec<usize> {
    let sizes = [1, 2, 2, 3, 4, 5, 16, 17, 32, 48, 70, 80, 257, 300, 1100, 5000, 70_001];
    loop {
        let shape: Vec<_> = (0..[0, 1, 2, 2, 2, 3, 3, 3, 4, 5][random.usize(..10)])
            .map(|_| sizes[random.usize(..sizes.len())])
            .collect();
        if shape.iter().fold(1, |count: usize, size| count.saturating_mul(*size)) <= most {
            return shape;
        }
    }
}

/// Checks that `run` fills a random layout from another, and leaves the gaps alone.
fn check<T: Element + bytemuck::Pod>(
    seed: u64,
    most: usize,
    [to, from]: [&Device; 2],
    run: &mut impl FnMut(&RawArray, &RawArray),
) {
    let random = &mut fastrand::Rng::with_seed(seed);
    let shape = random_shape(random, most);
    let [(mut expected, whole, out, out_offsets), (values, _, source, source_offsets)] = [(to, false), (from, true)]
        .map(|(device, is_source)| {
            let (layout, first, len) = random_layout(random, &shape, is_source);
            let mut values = vec![T::default(); len];
            random.fill(bytemuck::cast_slice_mut(&mut values));
            let whole = device.upload(&values).unwrap();
            let part = whole.raw().rearranged(layout.clone(), first as i64);
            (values, whole, part, offsets(&layout, first))
        });
    out_offsets.iter().zip(source_offsets).for_each(|(&to, from)| expected[to] = values[from]);
    run(&out, &source);
    assert!(whole.to_vec().unwrap() == expected, "seed {seed}: {} {:?} from {:?}", T::DTYPE, out.layout, source.layout);
}

fn check_seeds(seeds: u64, most: usize, devices: [&Device; 2], mut run: impl FnMut(&RawArray, &RawArray)) {
    let checks = [check::<u8>, check::<u16>, check::<u32>, check::<u64>];
    (0..seeds).zip(checks.iter().cycle()).for_each(|(seed, check)| check(seed, most, devices, &mut run));
}

#[test]
fn the_host_copies_any_layouts_with_every_instruction_set() {
    let threads = crate::with_threads(3.try_into().unwrap(), || Threads::for_work(3, 1)).unwrap();
    for level in levels() {
        // SAFETY: the arrays are on the host, each in its own memory.
        check_seeds(600, 400_000, [&Device::cpu(); 2], |to, from| unsafe {
            cpu::copy_on(level, threads, &Plan::new(to, from))
        });
    }
}

#[test]
fn a_gpu_copies_any_layouts_with_every_kernel() {
    let mut paths = BTreeSet::new();
    check_seeds(500, 100_000, [&Device::open("sim:sm_90a").unwrap(); 2], |to, from| {
        paths.insert(
            Tiled::choose(&Plan::new(to, from)).map(|(tiled, _)| (tiled.transposes, tiled.read > 1, tiled.write > 1)),
        );
        copy_raw(to, from).unwrap();
    });
    assert_eq!(paths.len(), 6, "{paths:?}");
}

#[test]
fn any_layouts_cross_between_devices() {
    let [cpu, first, second] = ["cpu", "sim:sm_80", "sim:gfx942"].map(|name| Device::open(name).unwrap());
    for devices in [[&cpu, &first], [&second, &cpu], [&first, &second]] {
        check_seeds(80, 10_000, devices, |to, from| copy_raw(to, from).unwrap());
    }
}

#[test]
fn bad_pairs_are_refused_before_anything_is_written() {
    let cpu = Device::cpu();
    let whole = cpu.upload(&[1_u8, 2, 3, 4]).unwrap();
    let part = |size, stride, offset| whole.raw().rearranged(Layout::new(&[size], &[stride]).unwrap(), offset);
    let other = cpu.zeros::<u8>(&[3]).unwrap();
    for (to, from, reason) in [
        (part(3, 1, 0), part(3, 1, 1), "shares memory"),
        (part(3, 0, 0), other.raw().clone(), "a place for each element"),
        (part(4, 1, 0), other.raw().clone(), "`source` has shape [3]"),
        (part(3, 1, 0), cpu.zeros::<i8>(&[3]).unwrap().raw().clone(), "expected int8"),
    ] {
        let message = copy_raw(&to, &from).unwrap_err().to_string();
        assert!(message.contains(reason), "{message}");
    }
    assert_eq!(whole.to_vec().unwrap(), [1, 2, 3, 4]);
}
