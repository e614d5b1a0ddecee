#pragma once

#include <algorithm>
#include <cstddef>
#include <initializer_list>
#include <iterator>
#include <memory>
#include <utility>

namespace tessera {

/// A vector that keeps up to `N` elements inside itself, so that a small op allocates nothing
/// for its shapes and arguments. The members mean what `std::vector`'s do.
template <class T, std::size_t N>
class SmallVector {
 public:
  using value_type = T;
  using iterator = T*;
  using const_iterator = const T*;

  // User-provided, so that `{}` does not zero the inline room.
  SmallVector() noexcept {}  // NOLINT(modernize-use-equals-default)
  SmallVector(std::initializer_list<T> items) : SmallVector(items.begin(), items.end()) {}
  explicit SmallVector(std::size_t count, const T& item = T()) { resize(count, item); }
  template <std::forward_iterator It>
  SmallVector(It first, It last) {
    append(first, last);
  }
  SmallVector(const SmallVector& other) { append(other.begin(), other.end()); }
  SmallVector(SmallVector&& other) noexcept { take(other); }
  ~SmallVector() { release(); }

  SmallVector& operator=(const SmallVector& other) {
    if (this != &other) {
      clear();
      append(other.begin(), other.end());
    }
    return *this;
  }
  SmallVector& operator=(SmallVector&& other) noexcept {
    if (this != &other) {
      release();
      take(other);
    }
    return *this;
  }

  std::size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T* data() { return data_; }
  const T* data() const { return data_; }
  T* begin() { return data_; }
  const T* begin() const { return data_; }
  T* end() { return data_ + size_; }
  const T* end() const { return data_ + size_; }
  T& operator[](std::size_t i) { return data_[i]; }
  const T& operator[](std::size_t i) const { return data_[i]; }
  T& front() { return data_[0]; }
  const T& front() const { return data_[0]; }
  T& back() { return data_[size_ - 1]; }
  const T& back() const { return data_[size_ - 1]; }

  template <class... Args>
  T& emplace_back(Args&&... args) {
    if (size_ == capacity_) [[unlikely]] {
      T item(std::forward<Args>(args)...);  // The arguments may point into this vector.
      grow(2 * capacity_);
      return *new (data_ + size_++) T(std::move(item));
    }
    T* item = new (data_ + size_) T(std::forward<Args>(args)...);
    ++size_;
    return *item;
  }
  void push_back(const T& item) { emplace_back(item); }
  void push_back(T&& item) { emplace_back(std::move(item)); }
  void pop_back() { data_[--size_].~T(); }
  template <std::forward_iterator It>
  void append(It first, It last) {
    reserve(size_ + static_cast<std::size_t>(std::distance(first, last)));
    for (; first != last; ++first, ++size_) new (data_ + size_) T(*first);
  }
  T* insert(const T* position, T item) {
    const std::ptrdiff_t index = position - data_;
    push_back(std::move(item));
    std::rotate(data_ + index, end() - 1, end());
    return data_ + index;
  }
  T* erase(const T* position) {
    T* hole = data_ + (position - data_);
    std::move(hole + 1, end(), hole);
    pop_back();
    return hole;
  }
  void resize(std::size_t count, const T& item = T()) {
    reserve(count);
    while (size_ > count) pop_back();
    for (; size_ < count; ++size_) new (data_ + size_) T(item);
  }
  void reserve(std::size_t count) {
    if (count > capacity_) [[unlikely]]
      grow(count);
  }
  void clear() {
    std::destroy(begin(), end());
    size_ = 0;
  }

  friend bool operator==(const SmallVector& a, const SmallVector& b) {
    if (a.size_ != b.size_) return false;
    for (std::size_t i = 0; i < a.size_; ++i) {
      if (!(a[i] == b[i])) return false;
    }
    return true;
  }

 private:
  T* room() { return reinterpret_cast<T*>(room_); }

  [[gnu::noinline]] void grow(std::size_t capacity) {
    T* larger = std::allocator<T>().allocate(capacity);
    std::uninitialized_move(begin(), end(), larger);
    const std::size_t size = size_;
    release();
    data_ = larger;
    size_ = size;
    capacity_ = capacity;
  }
  void release() {
    clear();
    if (capacity_ > N) std::allocator<T>().deallocate(data_, capacity_);
    data_ = room();
    capacity_ = N;
  }
  void take(SmallVector& other) {
    if (other.capacity_ > N) {
      data_ = std::exchange(other.data_, other.room());
      size_ = std::exchange(other.size_, 0);
      capacity_ = std::exchange(other.capacity_, N);
      return;
    }
    for (; size_ < other.size_; ++size_) new (data_ + size_) T(std::move(other[size_]));
    other.clear();
  }

  T* data_ = room();
  std::size_t size_ = 0;
  std::size_t capacity_ = N;
  alignas(T) std::byte room_[N * sizeof(T)];  // NOLINT(bugprone-sizeof-expression)
};

}  // namespace tessera
