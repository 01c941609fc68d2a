//! Sparse matrices, SpMV, SpMM and SDDMM. Wherever the order of summation is promised, the bits are compared.

pub(super) mod model;

use model::{Format, Model, fma, ordered_dot, ordered_sum, scaled};
use ndarray::{ArrayD, IxDyn};
use ulpine::{Determinism, Layout, Sddmm, Sparse, SparseMatmul, sddmm};

use crate::support::{Placed, Placement, Random, Real, close, refused, same_bits, upload};
use crate::{Checked, Context, Need, Stop, Suite, check};

const PLAIN: [f64; 2] = [1.0, 0.0];
const SCALED: [f64; 2] = [-1.5, 0.3];
const ROW_MAJOR: [Placement; 2] = [Placement::RowMajor; 2];
const FORMATS: [(&str, Format); 3] = [("csr", Format::Csr), ("csc", Format::Csc), ("coo", Format::Coo)];

/// Empty rows at both ends and inside, and lengths around a segment's and a tile's.
fn mixed<T: Real>() -> Model<T> {
    Model::with_lengths(&[0, 0, 3, 128, 1, 129, 0, 7, 256, 244, 2, 9, 0, 600, 1, 1, 31, 0], 41)
}

fn structures() -> [(&'static str, Model<f32>); 9] {
    let mut random = Random::new(2);
    let short: Vec<_> = (0..700).map(|_| random.below(5)).collect();
    // Runs of eleven consecutive columns, which start at every place among eight entries.
    let mut runs = Model::with_lengths(&[33; 70], 500);
    for run in runs.entries.chunks_mut(11) {
        let first = random.below(3) * 244;
        run.iter_mut().zip(first..).for_each(|(entry, column)| entry.1 = column);
    }
    [
        ("mixed", mixed()),
        ("short-rows", Model::with_lengths(&short, 300)),
        ("many-tiles", Model::with_lengths(&[90; 800], 3000)),
        ("one-per-row", Model::with_lengths(&[1; 513], 9)),
        ("all-long", Model::with_lengths(&[256, 512, 300], 70)),
        ("huge-row", Model::with_lengths(&[2, 17_000, 0, 5], 500)),
        ("power-law", Model::with_lengths(&Vec::from_iter((0..600).map(|row| 900 / (row * 7 % 600 + 1))), 500)),
        ("runs", runs),
        ("far-columns", Model::with_lengths(&[40; 30], 70_000)),
    ]
}

/// The columns of a row, given the number of rows.
type Pattern = fn(usize, usize) -> Vec<usize>;

/// Matrices whose rows share columns or scatter them, which have kernels of their own.
fn reusing() -> [(&'static str, Pattern); 3] {
    [
        ("grid", |row, rows| Vec::from_iter((0..12).map(|i| row + i / 4 * 30 + i % 4).filter(|at| *at < rows))),
        ("unsorted-blocks", |row, rows| {
            let mut random = Random::new(row as u64 / 14);
            let columns = Vec::from_iter((0..5 + random.below(20)).map(|_| random.below(9) * (rows / 9)));
            columns[..columns.len() - row % 2].to_vec()
        }),
        ("scattered", |row, rows| {
            let mut random = Random::new(row as u64);
            let mut columns = Vec::from_iter((0..9 + random.below(12)).map(|_| random.below((5 * rows).max(40_000))));
            columns.sort_unstable();
            columns
        }),
    ]
}

pub(super) fn declare(suite: &mut Suite) {
    suite.case("Beyond2To31", beyond_32_bits).requires(Need::GpuMemory(60 << 30));
    suite.case("Large", large).requires(Need::Hardware);
    suite.cases("Spmv", structures(), |context, model| {
        [PLAIN, SCALED].into_iter().try_for_each(|scalars| spmv(context, model, scalars))
    });
    suite.case("SpmvFloat64", |context| spmv::<f64>(context, &mixed(), SCALED));
    suite.cases("Invariant", structures(), |context, model| {
        [1, 4].into_iter().try_for_each(|width| spmm(context, model, width, PLAIN, ROW_MAJOR))
    });
    suite.cases("Widths", [2, 7, 16, 47, 64, 136].map(|width| (width, width)), |context, &width| {
        spmm::<f32>(context, &mixed(), width, SCALED, ROW_MAJOR)?;
        spmm::<f64>(context, &mixed(), width, PLAIN, ROW_MAJOR)
    });
    suite.cases("Reuse", reusing(), |context, pattern| {
        reuses::<f32>(context, pattern, &[16, 44, 128]).and_then(|()| reuses::<f64>(context, pattern, &[26]))
    });
    suite.cases("Placements", Placement::ALL.map(|placement| (placement, placement)), |context, &placement| {
        spmm::<f32>(context, &mixed(), 8, SCALED, [placement, Placement::RowMajor])?;
        spmm::<f32>(context, &mixed(), 8, SCALED, [Placement::RowMajor, placement])?;
        spmm::<f32>(context, &mixed(), 1, SCALED, [placement; 2])?;
        sampled::<f32>(context, &mixed(), Format::Csr, 12, SCALED, placement)
    });
    suite.cases("Formats", FORMATS, formats);
    suite.cases("Sddmm", [0, 1, 32, 45, 64, 100].map(|depth| (depth, depth)), |context, &depth| {
        sampled::<f32>(context, &mixed(), Format::Csr, depth, PLAIN, Placement::RowMajor)?;
        sampled::<f64>(context, &mixed(), Format::Csr, depth, SCALED, Placement::RowMajor)
    });
    suite.cases("SddmmFormats", FORMATS, |context, &format| {
        sampled::<f32>(context, &mixed(), format, 8, SCALED, Placement::RowMajor)
    });
    suite.cases("Empty", [("0x0", [0, 0]), ("0x3", [0, 3]), ("3x0", [3, 0]), ("3x5", [3, 5])], empty);
    suite.case("NonFinite", non_finite);
    suite.case("Vendor", vendor).requires(Need::Hardware).requires(Need::Gpu);
    suite.case("BadStructure", bad_structure);
    suite.case("Refusals", refusals);
}

pub(super) fn normals<T: Real>(shape: &[usize], seed: u64) -> ArrayD<T> {
    let mut random = Random::new(seed);
    ArrayD::from_shape_simple_fn(IxDyn(shape), || T::nearest(random.normal()))
}

/// What an output holds beforehand: NaN, unless `beta` will read it.
fn old_values<T: Real>(shape: &[usize], [_, beta]: [f64; 2]) -> ArrayD<T> {
    if beta == 0.0 { ArrayD::from_elem(shape, T::POISON) } else { normals(shape, 4) }
}

fn flat<T: Copy>(array: &ArrayD<T>) -> Vec<T> {
    array.iter().copied().collect()
}

/// Checks the bits of `matrix·x` under `invariant`.
fn multiplies_as<T: Real>(
    matrix: &Sparse<T>,
    model: &Model<T>,
    width: usize,
    scalars: [f64; 2],
    placements: [Placement; 2],
) -> Checked {
    let (x, old) = (normals::<T>(&[model.shape[1], width], 3), old_values::<T>(&[model.shape[0], width], scalars));
    let placed_x = Placed::new(matrix.device(), x.view(), placements[0])?;
    let mut out = Placed::new(matrix.device(), old.view(), placements[1])?;
    let product = SparseMatmul::new().alpha(scalars[0]).beta(scalars[1]).determinism(Determinism::Invariant);
    product.run_into(&mut out.view_mut(), matrix, &placed_x.view())?;
    let sums = model.product(&flat(&x), width, ordered_sum);
    same_bits(&out.read()?, &Vec::from_iter(sums.into_iter().zip(old).map(|(sum, old)| scaled(scalars, sum, old))))
}

fn spmm<T: Real>(
    context: &Context,
    model: &Model<T>,
    width: usize,
    scalars: [f64; 2],
    placements: [Placement; 2],
) -> Checked {
    multiplies_as(&model.upload(&context.device, Format::Csr)?, model, width, scalars, placements)
}

/// The same bits before and after a second product has planned, among long and empty rows.
fn reuses<T: Real>(context: &Context, pattern: &Pattern, widths: &[usize]) -> Checked {
    let (multiprocessors, mut random) =
        (context.device.queue().map_or(1, |q| q.info().multiprocessors), Random::new(1));
    let rows = 770 * multiprocessors as usize + 3;
    let columns = |row| match row {
        5 => Vec::from_iter(0..200),
        8..13 => Vec::new(),
        _ => pattern(row, rows),
    };
    let entries = (0..rows).flat_map(|row| columns(row).into_iter().map(move |column| (row, column)));
    let entries = Vec::from_iter(entries.map(|(row, column)| (row, column, T::nearest(random.normal()))));
    let model = Model { shape: [rows, entries.iter().map(|entry| entry.1 + 1).max().unwrap_or(0)], entries };
    let matrix = model.upload(&context.device, Format::Csr)?;
    [4, 16].into_iter().try_for_each(|width| multiplies_as(&matrix, &model, width, PLAIN, ROW_MAJOR))?;
    let planned = matrix.plan_bytes();
    widths.iter().try_for_each(|width| multiplies_as(&matrix, &model, *width, SCALED, ROW_MAJOR))?;
    // Only the scattered matrix is wider than it is tall, and only a GPU lists the columns that rows share.
    let (grown, is_shared) =
        (matrix.plan_bytes() - planned, model.shape[1] <= rows && context.device.queue().is_some());
    check!((grown > 0) == is_shared, "later products added {grown} bytes to the plans");
    Ok(())
}

/// Each output's exact value, and the most by which a sum in any order may miss it.
fn bounds<T: Real>(model: &Model<T>, x: &[T], width: usize) -> Vec<(f64, f64)> {
    model.product(x, width, |terms| {
        let products = terms.iter().map(|(a, b)| a.widened() * b.widened());
        let roundings = 2 * terms.len().min(400) + 4;
        (products.clone().sum(), products.map(f64::abs).sum::<f64>() * roundings as f64 * T::ROUNDOFF)
    })
}

/// At the default level: accurate, and the same bits from a second matrix and from strided vectors.
fn spmv<T: Real>(context: &Context, model: &Model<T>, scalars: [f64; 2]) -> Checked {
    let (x, old) = (normals::<T>(&model.shape[1..], 3), old_values::<T>(&model.shape[..1], scalars));
    let product = SparseMatmul::new().alpha(scalars[0]).beta(scalars[1]).determinism(Determinism::Runs);
    let run = |placement| {
        let (x, mut out) =
            (Placed::new(&context.device, x.view(), placement)?, Placed::new(&context.device, old.view(), placement)?);
        product.run_into(&mut out.view_mut(), &model.upload(&context.device, Format::Csr)?, &x.view())?;
        out.read()
    };
    let (found, bounds) = (run(Placement::RowMajor)?, bounds(model, &flat(&x), 1));
    let kept = Vec::from_iter(old.iter().map(|old| if scalars[1] == 0.0 { 0.0 } else { scalars[1] * old.widened() }));
    let exact = Vec::from_iter(bounds.iter().zip(&kept).map(|((sum, _), kept)| scalars[0] * sum + kept));
    close(&found, &exact, |i| scalars[0].abs() * bounds[i].1 + 4.0 * T::ROUNDOFF * kept[i].abs())?;
    same_bits(&run(Placement::Spaced)?, &found)
}

fn sampled<T: Real>(
    context: &Context,
    model: &Model<T>,
    format: Format,
    depth: usize,
    scalars: [f64; 2],
    placement: Placement,
) -> Checked {
    let (device, [rows, columns]) = (&context.device, model.shape);
    let (u, v) = (normals::<T>(&[rows, depth], 5), normals::<T>(&[columns, depth], 6));
    let (entries, matrix) = (model.given(format), model.upload(device, format)?);
    let old = old_values::<T>(&[entries.len()], scalars);
    let dot = |row, column| ordered_dot((0..depth).map(|k| (u[[row, k]], v[[column, k]])));
    let weighted = entries.iter().map(|(row, column, value)| fma(*value, dot(*row, *column), T::nearest(-0.0)));
    let expected = Vec::from_iter(weighted.zip(&old).map(|(sum, old)| scaled(scalars, sum, *old)));

    let (u, v) = (Placed::new(device, u.view(), placement)?, Placed::new(device, v.view(), placement)?);
    [(matrix.t(), &v, &u), (matrix, &u, &v)].into_iter().try_for_each(|(matrix, left, right)| {
        let mut out = Placed::new(device, old.view(), placement)?;
        let product = Sddmm::new().alpha(scalars[0]).beta(scalars[1]);
        product.run_into(&mut out.view_mut(), &matrix, &left.view(), &right.view().t())?;
        same_bits(&out.read()?, &expected)
    })
}

/// A matrix, its transpose, new values and the conversions, from each format.
fn formats(context: &Context, &format: &Format) -> Checked {
    let model = mixed::<f32>().sorted();
    let (matrix, given) = (model.upload(&context.device, format)?, model.given(format));
    multiplies_as(&matrix, &model, 4, PLAIN, ROW_MAJOR)?;
    multiplies_as(&matrix.t(), &model.transposed(), 4, PLAIN, ROW_MAJOR).map_err(|stop| stop.at("transposed"))?;

    let planned = matrix.plan_bytes();
    let doubled = matrix.with_values(&context.device.upload(&Vec::from_iter(given.iter().map(|e| 2.0 * e.2))[..])?)?;
    let entries = model.entries.iter().map(|(row, column, value)| (*row, *column, 2.0 * value)).collect();
    multiplies_as(&doubled, &Model { entries, ..model }, 4, PLAIN, ROW_MAJOR).map_err(|stop| stop.at("new values"))?;
    check!(doubled.plan_bytes() == planned, "new values changed the plans from {planned} bytes");

    let on_host = matrix.t().to_device(&ulpine::Device::cpu())?;
    let ([columns, rows], csr) = (on_host.coordinates()?, matrix.csr()?);
    same_bits(&rows.to_vec()?, &Vec::from_iter(given.iter().map(|entry| entry.0 as u32)))?;
    same_bits(&columns.to_vec()?, &Vec::from_iter(given.iter().map(|entry| entry.1 as u32)))?;
    same_bits(&csr.columns.to_vec()?, &Vec::from_iter(model.entries.iter().map(|entry| entry.1 as u32)))?;
    same_bits(&csr.values.to_vec()?, &Vec::from_iter(model.entries.iter().map(|entry| entry.2)))
}

fn empty(context: &Context, &shape: &[usize; 2]) -> Checked {
    let model = Model::<f32> { shape, entries: Vec::new() };
    for (_, format) in FORMATS {
        let matrix = model.upload(&context.device, format)?;
        [0, 1, 4].into_iter().try_for_each(|width| multiplies_as(&matrix, &model, width, SCALED, ROW_MAJOR))?;
        multiplies_as(&matrix.t(), &model.transposed(), 2, PLAIN, ROW_MAJOR)?;
    }
    spmv(context, &model, PLAIN).and_then(|()| spmv(context, &model, SCALED))?;
    sampled(context, &model, Format::Coo, 3, PLAIN, Placement::RowMajor)
}

/// An infinity or a NaN in `x` reaches only the rows that have an entry for it, however a kernel pads its work.
fn non_finite(context: &Context) -> Checked {
    let entries = vec![(0, 1, 2.0), (1, 0, 1.0), (2, 1, 3.0), (3, 2, 1.0), (4, 0, 0.0), (5, 1, 1.0)];
    let matrix = Model::<f32> { shape: [7, 3], entries }.upload(&context.device, Format::Csr)?;
    let (x, expected) = ([f32::INFINITY, 5.0, f32::NAN], [10.0, f32::INFINITY, 15.0, f32::NAN, f32::NAN, 5.0, 0.0]);
    [1, 4].into_iter().try_for_each(|width| {
        let widen = |values: &[f32]| Vec::from_iter(values.iter().flat_map(|value| vec![*value; width]));
        let found = SparseMatmul::new().run(&matrix, &upload(&context.device, &widen(&x), &[3, width])?)?;
        same_bits(&found.to_vec()?, &widen(&expected))
    })
}

/// Enough work for every thread and multiprocessor, with lengths that follow a power law.
fn large(context: &Context) -> Checked {
    let lengths = Vec::from_iter(Random::new(7).permutation(30_000).into_iter().map(|rank| 25_000 / (rank + 1)));
    let model = Model::<f32>::with_lengths(&lengths, 100_000).sorted();
    let matrix = model.upload(&context.device, Format::Coo)?;
    spmv(context, &model, SCALED)?;
    [1, 32].into_iter().try_for_each(|width| multiplies_as(&matrix, &model, width, SCALED, ROW_MAJOR))?;
    multiplies_as(&matrix.t(), &model.transposed(), 4, PLAIN, ROW_MAJOR)?;
    sampled(context, &model, Format::Coo, 16, PLAIN, Placement::RowMajor)
}

/// More than 2^31 entries, and then a dense operand of more than 2^31 elements.
fn beyond_32_bits(context: &Context) -> Checked {
    let (device, rows, each) = (&context.device, 2200, 1 << 20);
    let offsets = device.upload(&Vec::from_iter((0..=rows as i64).map(|row| row * each))[..])?;
    let (one, entries) = (device.upload(&[1u32])?, [rows * each as usize]);
    let half = device.upload(&[0.5f32])?;
    let matrix = Sparse::from_csr([rows, 2], &offsets, &one.broadcast_to(&entries)?, &half.broadcast_to(&entries)?)?;
    for width in [1, 2] {
        let x = upload(device, &[vec![9.0, 3.0], vec![9.0, 9.0, 3.0, 3.0]][width - 1], &[2, width])?;
        same_bits(&SparseMatmul::new().run(&matrix, &x)?.to_vec()?, &vec![1.5 * each as f32; rows * width])?;
    }
    drop(matrix);

    let (columns, width) = (2_200_000, 1000);
    let mut x = device.zeros::<f32>(&[columns, width])?;
    ulpine::copy_into(&mut x.view_mut().sliced(0, columns - 1..columns, 1)?, &half)?;
    let last =
        Model::<f32> { shape: [1, columns], entries: vec![(0, columns - 1, 4.0)] }.upload(device, Format::Csr)?;
    same_bits(&SparseMatmul::new().run(&last, &x)?.to_vec()?, &vec![2.0; width])
}

/// The vendor's algorithms are offered only at `off`, and give the product.
fn vendor(context: &Context) -> Checked {
    let mut model = mixed::<f32>().sorted();
    model.entries.dedup_by_key(|(row, column, _)| (*row, *column));
    let (matrix, off) =
        (model.upload(&context.device, Format::Csr)?, SparseMatmul::new().determinism(Determinism::Off));
    for width in [1, 8] {
        let host = flat(&normals::<f32>(&[model.shape[1], width], 3));
        let (x, bounds) = (upload(&context.device, &host, &[model.shape[1], width])?, bounds(&model, &host, width));
        let names = Vec::from_iter(off.kernels(&matrix, &x)?.into_iter().filter(|name| name.starts_with("vendor")));
        if names.is_empty() {
            return Err(Stop::skipped("the vendor's sparse library was not found"));
        }
        for name in names {
            let found = off.clone().kernel(name).run(&matrix, &x)?.to_vec()?;
            close(&found, &Vec::from_iter(bounds.iter().map(|b| b.0)), |i| bounds[i].1)
                .map_err(|stop| stop.at(name))?;
            refused(SparseMatmul::new().determinism(Determinism::Runs).kernel(name).run(&matrix, &x), &[name, "rows"])?;
        }
    }
    Ok(())
}

fn bad_structure(context: &Context) -> Checked {
    let device = &context.device;
    let values = device.upload(&[1f32; 3])?;
    let csr = |offsets: &[i64], columns: &[i64]| {
        Sparse::from_csr([2, 4], &device.upload(offsets)?, &device.upload(columns)?, &values)
    };
    refused(csr(&[0, 1, 3], &[0, 4, 5]), &["`columns`[1] is 4", "less than 4"])?;
    refused(csr(&[0, 1, 3], &[0, 1, -1]), &["`columns`[2] is -1"])?;
    refused(csr(&[0, 1, 3], &[1 << 32, 1, 1]), &["`columns`[0] is 4294967296"])?;
    let mut columns = vec![0i64; 9000];
    (columns[5000], columns[8999]) = (4, -1);
    let (rows, many) = (device.zeros::<i32>(&[9000])?, device.zeros::<f32>(&[9000])?);
    refused(Sparse::from_coo([2, 4], &rows, &device.upload(&columns[..])?, &many), &["`columns`[5000] is 4"])?;
    refused(csr(&[1, 1, 3], &[0, 1, 2]), &["`offsets`[0] is 1", "from 0 to 3"])?;
    refused(csr(&[0, 4, 3], &[0, 1, 2]), &["`offsets`[1] is 4"])?;
    refused(csr(&[0, -1, 3], &[0, 1, 2]), &["`offsets`[1] is -1"])?;
    refused(csr(&[0, 1, 2], &[0, 1, 2]), &["`offsets`[2] is 2"])?;
    refused(csr(&[0, 3], &[0, 1, 2]), &["`offsets` has 2", "expected 3"])?;
    refused(csr(&[0, 1, 2], &[0, 1]), &["`values`", "[3]", "[2]"])?;
    let (falling, indices) = (device.upload(&[0, 2, 1, 3])?, device.upload(&[0, 2, 1])?);
    refused(Sparse::from_csc([3, 3], &falling, &indices, &values), &["`offsets`[2] is 1"])?;
    refused(Sparse::from_coo([2, 3], &indices, &indices, &values), &["`rows`[1] is 2"])?;
    refused(Sparse::from_coo([1 << 40, 3], &indices, &indices, &values), &["`shape`", "2147483647"])?;
    refused(Sparse::from_coo([3, 3], &values, &indices, &values), &["`rows` holds float32"])?;
    refused(Sparse::from_coo([3, 3], &indices, &indices, &indices), &["`values` holds int32"])
}

fn refusals(context: &Context) -> Checked {
    let (device, product) = (&context.device, SparseMatmul::new());
    let matrix = Model::<f32>::with_lengths(&[1, 2], 3).upload(device, Format::Csr)?;
    let (x, mut out) = (device.zeros::<f32>(&[3, 2])?, Placed::<f32>::poisoned(device, &[2, 2], Placement::RowMajor)?);
    refused(product.run_into(&mut out.view_mut(), &matrix, &x.t()), &["`x` has shape [2, 3]", "[3, n]"])?;
    refused(product.run_into(&mut out.view_mut(), &matrix, &device.zeros(&[3])?), &["`out`", "expected [2]"])?;
    refused(product.clone().kernel("other").run_into(&mut out.view_mut(), &matrix, &x), &["other", "rows"])?;
    refused(product.clone().beta(1.0).run(&matrix, &x), &["`beta`", "no `out`"])?;
    refused(product.run(&matrix.clone().untyped(), &device.zeros::<f64>(&[3])?.untyped()), &["float64", "float32"])?;
    refused(matrix.with_values(&x), &["`values`", "[3]"])?;
    refused(sddmm(&matrix, &x, &x.t()), &["`u` has shape [3, 2]", "[2, k]"])?;
    refused(sddmm(&matrix, &x.t(), &x), &["`v` has shape [3, 2]", "[3, 3]"])?;
    // SAFETY: the view covers part of `x`, and the call is refused before anything is written.
    let mut alias = unsafe { ulpine::ViewMut::<f32>::from_raw(device, x.address(), Layout::row_major(&[2, 2])?) }?;
    refused(product.run_into(&mut alias, &matrix, &x), &["shares memory with `x`"])?;
    same_bits(&out.read()?, &[f32::NAN; 4])
}
