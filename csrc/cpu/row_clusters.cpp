#include "cpu/row_clusters.h"

#include <algorithm>

#include "cpu/key_set.h"
#include "cpu/parallel.h"
#include "cpu/rows.h"

namespace pymask::cpu {
namespace {

struct Cluster {
  int64_t height() const { return rows.size(); }

  std::vector<int64_t> rows;
  KeySet keys;
  int64_t width = 0, cells = 0;  // its count of keys, and of seen cells
};

double cost_of(const ClusterJob& job, int64_t rows, int64_t keys) {
  return double(rows + job.extra_rows) * keys + job.cluster_cost;
}

// One pass of greedy clustering. A newcomer joins a cluster that it shares a key with, if that
// lowers the cost of a seen cell for both.
class Clustering {
 public:
  Clustering(const ClusterJob& job, int64_t columns, bool takes_best)
      : job_(job),
        takes_best_(takes_best),
        owners_(columns, kNone),
        newcomer_words_(ceil_div(columns, kWordKeys)) {}

  void add(const Cluster& newcomer) {
    const int32_t chosen = partner_of(newcomer);
    if (chosen == kNone) clusters.emplace_back();
    latest_ = chosen == kNone ? int32_t(clusters.size() - 1) : chosen;
    Cluster& cluster = clusters[latest_];
    cluster.rows.insert(cluster.rows.end(), newcomer.rows.begin(), newcomer.rows.end());
    cluster.cells += newcomer.cells;
    if (cluster.keys == newcomer.keys) return;
    both_.clear();
    for_each_word(cluster.keys, newcomer.keys, [&](int64_t index, uint64_t own, uint64_t added) {
      both_.push_back({index, own | added});
      cluster.width += count_bits(added & ~own);
      for_each_key({index, added & ~own}, [&](int64_t key) { owners_[key] = latest_; });
    });
    words += both_.size() - cluster.keys.size();
    cluster.keys = both_;
  }

  std::vector<Cluster> clusters;
  int64_t words = 0;

 private:
  static constexpr int32_t kNone = -1;
  static constexpr int kMostCandidates = 8;

  int32_t partner_of(const Cluster& newcomer) {
    if (latest_ != kNone && clusters[latest_].keys == newcomer.keys &&
        clusters[latest_].height() + newcomer.height() <= job_.max_rows) {
      return latest_;
    }
    int32_t tried[kMostCandidates], best = kNone, previous = kNone;
    int count = 0;
    double least = cost_of(job_, newcomer.height(), newcomer.width) / newcomer.cells;
    const auto is_done = [&] {
      return count == kMostCandidates || (best != kNone && !takes_best_);
    };
    const auto consider = [&](int32_t index) {
      if (index == std::exchange(previous, index) || index == kNone || is_done()) return;
      if (std::count(tried, tried + count, index)) return;
      const Cluster& cluster = clusters[tried[count++] = index];
      const int64_t rows = cluster.height() + newcomer.height();
      if (rows > job_.max_rows) return;
      int64_t shared = 0;
      for (const KeyWord word : cluster.keys)
        shared += count_bits(word.bits & newcomer_words_[word.index]);
      const int64_t keys = cluster.width + newcomer.width - shared;
      // A lone row would rather wait for rows that are more like it.
      if (2 * shared < (takes_best_ ? 1 : lesser(cluster.width, newcomer.width))) return;
      const double cost = cost_of(job_, rows, keys) / (cluster.cells + newcomer.cells);
      if (cost < least && cost * cluster.cells < cost_of(job_, cluster.height(), cluster.width)) {
        best = index, least = cost;
      }
    };
    for (const KeyWord word : newcomer.keys) newcomer_words_[word.index] = word.bits;
    consider(latest_);
    for (auto word = newcomer.keys.begin(); word != newcomer.keys.end() && !is_done(); ++word) {
      for_each_key(*word, [&](int64_t key) { consider(owners_[key]); });
    }
    for (const KeyWord word : newcomer.keys) newcomer_words_[word.index] = 0;
    return best;
  }

  const ClusterJob& job_;
  const bool takes_best_;                 // or the first that will do
  std::vector<int32_t> owners_;           // the cluster that last took each key in
  std::vector<uint64_t> newcomer_words_;  // all of them, so that no comparison has to search
  int32_t latest_ = kNone;
  KeySet both_;
};

// Gives false if the clusters' keys outgrow the record.
bool cluster_rows(const Program& program, const Plane& plane, const ClusterJob& job,
                  std::vector<Cluster>& clusters) {
  Clustering of_rows(job, program.columns.length, false);
  Cluster single{{0}, {}};
  const auto fits = [&] { return 2 * of_rows.words <= job.capacity; };
  produce_rows(program, plane, {0, program.rows.length}, [&](int64_t row) {
    return KeySetSink{single.keys, [&, row] {
                        single.rows[0] = row, single.width = 0;
                        for (const KeyWord word : single.keys)
                          single.width += count_bits(word.bits);
                        single.cells = single.width;
                        if (single.width && fits()) of_rows.add(single);
                      }};
  });
  if (!fits()) return false;
  clusters = std::move(of_rows.clusters);
  // Rows arrive along one axis of a grid. Each later pass can join along another.
  for (size_t before = SIZE_MAX; clusters.size() + clusters.size() / 4 < before;) {
    before = clusters.size();
    Clustering again(job, program.columns.length, true);
    for (const Cluster& cluster : clusters) loops::poll(), again.add(cluster);
    clusters = std::move(again.clusters);
  }
  return true;
}

// Batches clusters of one height, for as long as padding their keys costs less than a call.
Span next_batch(const std::vector<Cluster>& sorted, int64_t begin, const ClusterJob& job) {
  const int64_t rows = sorted[begin].height(), keys = sorted[begin].width;
  const int64_t most = lesser(job.max_tokens / (rows + keys), job.max_cells / (rows * keys));
  int64_t end = begin + 1, waste = 0;
  for (; end < lesser<int64_t>(sorted.size(), begin + most) && sorted[end].height() == rows;
       ++end) {
    waste += (keys - sorted[end].width) * (rows + job.extra_rows);
    if (waste > job.call_cost) break;
  }
  return {begin, end};
}

// The first bit of each aligned block of `size` keys, which is a power of two.
uint64_t block_starts(int64_t size) { return UINT64_MAX / bits_below<uint64_t>(size); }

// The largest blocks that these clusters' keys come in. A block is gathered as one piece.
int64_t key_block(const Cluster* members, int64_t count, int64_t columns) {
  uint64_t edges = uint64_t(1) << columns % kWordKeys;
  for (const Cluster* own = members; own != members + count; ++own) {
    for (const KeyWord word : own->keys) edges |= word.bits ^ word.bits << 1;
  }
  int64_t size = kWordKeys;
  while (edges & ~block_starts(size)) size /= 2;
  return size;
}

// Finds whether item j of list i is first + i * across + j * along. If not, `along` is 0.
void record_strides(const int64_t* items, int64_t lists, int64_t length, int64_t* fields) {
  const int64_t across = lists > 1 ? items[length] - items[0] : 1;
  const int64_t along = length > 1 ? items[1] - items[0] : 1;
  bool is_regular = across > 0 && along > 0;
  for (int64_t i = 0; is_regular && i < lists; ++i) {
    for (int64_t j = 0; j < length; ++j) {
      is_regular &= items[i * length + j] == items[0] + i * across + j * along;
    }
  }
  fields[kFirst] = items[0], fields[kAcross] = across, fields[kAlong] = is_regular ? along : 0;
}

void record_plane(const Program& program, const Plane& plane, const ClusterJob& job,
                  int64_t* record) {
  record[kCost] = -1, record[kBatchCount] = 0;
  std::vector<Cluster> clusters;
  if (!cluster_rows(program, plane, job, clusters)) return;
  std::stable_sort(clusters.begin(), clusters.end(), [](const Cluster& one, const Cluster& other) {
    return std::pair(one.height(), one.width) > std::pair(other.height(), other.width);
  });
  std::vector<Span> batches;
  for (int64_t done = 0; done < int64_t(clusters.size()); done = batches.back().end) {
    batches.push_back(next_batch(clusters, done, job));
  }

  struct RowBits {
    const KeySet* among;
    uint64_t* out;
  };
  std::vector<RowBits> bits_of_row(program.rows.length);
  Span unread{program.rows.length, 0};  // the rows whose bits need a second scan
  int64_t used = kClusterFields + kBatchFields * batches.size(), *fields = record + kClusterFields;
  double cost = 0;
  for (const Span batch : batches) {
    const Cluster* members = &clusters[batch.begin];
    const int64_t count = batch.end - batch.begin, rows = members->height(), keys = members->width;
    const bool is_full = std::all_of(members, members + count,
                                     [&](const Cluster& own) { return own.cells == rows * keys; });
    const int64_t words = is_full ? 0 : ceil_div(keys, kWordKeys);
    const int64_t block = key_block(members, count, program.columns.length);
    const int64_t size = count * (rows + keys / block + rows * words);
    if (used + size > job.capacity) return;
    int64_t *row_list = record + used, *key_list = row_list + count * rows;
    uint64_t* bits = reinterpret_cast<uint64_t*>(key_list + count * keys / block);
    const uint64_t starts = block_starts(block);
    std::fill_n(bits, count * rows * words, 0);
    for (const Cluster* own = members; own != members + count; ++own) {
      for (const int64_t row : own->rows) {
        *row_list++ = row;
        if (own->cells == rows * own->width) {
          for (int64_t word = 0; word < words; ++word) {
            bits[word] = bits_below<uint64_t>(greater<int64_t>(0, own->width - word * kWordKeys));
          }
        } else {
          bits_of_row[row] = {&own->keys, bits};
          unread = {lesser(unread.begin, row), greater(unread.end, row + 1)};
        }
        bits += words;
      }
      for (const KeyWord word : own->keys) {
        for_each_key({word.index, word.bits & starts},
                     [&](int64_t key) { *key_list++ = key >> __builtin_ctzll(block); });
      }
      key_list = std::fill_n(key_list, (keys - own->width) / block, int64_t(key_list[-1]));
    }
    fields[kClusters] = count, fields[kRows] = rows, fields[kKeys] = keys;
    fields[kKeyBlock] = block, fields[kIsFull] = is_full;
    record_strides(record + used, count, rows, fields + kRowStrides);
    record_strides(row_list, count, keys / block, fields + kKeyStrides);
    fields += kBatchFields, used += size;
    cost += job.call_cost + count * cost_of(job, rows, keys);
  }
  if (unread.begin < unread.end) {
    KeySet keys;
    produce_rows(program, plane, unread, [&](int64_t row) {
      return KeySetSink{keys, [&keys, own = bits_of_row[row]] {
                          if (own.among) mark_among(*own.among, keys, own.out);
                        }};
    });
  }
  record[kCost] = int64_t(lesser(cost, 0x1p62)), record[kBatchCount] = batches.size();
}

}  // namespace

void row_clusters(const Program& program, const ClusterJob& job) {
  const int64_t plane_cost = program.rows.length * (kWordKeys + program.columns.length / kWordKeys);
  for_each_piece(program.planes(), 1, plane_cost, [&](int64_t flat, Span) {
    record_plane(program, program.plane(flat), job, job.records + flat * job.capacity);
  });
}

}  // namespace pymask::cpu
