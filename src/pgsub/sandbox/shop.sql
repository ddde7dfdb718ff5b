CREATE TABLE customers (id int PRIMARY KEY, name text NOT NULL, email text UNIQUE);
CREATE TABLE products (id int PRIMARY KEY, name text NOT NULL, price numeric(8, 2) NOT NULL, stock int NOT NULL);
CREATE TABLE orders (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    customer int NOT NULL REFERENCES customers,
    status text NOT NULL DEFAULT 'placed',
    placed timestamptz NOT NULL DEFAULT now()
);
CREATE TABLE order_lines (
    order_id bigint REFERENCES orders ON DELETE CASCADE,
    product int REFERENCES products,
    quantity int NOT NULL,
    PRIMARY KEY (order_id, product)
);
CREATE TABLE page_views (id bigserial PRIMARY KEY, path text NOT NULL, seen timestamptz NOT NULL DEFAULT now());

INSERT INTO customers SELECT n, 'Customer ' || n, 'customer' || n || '@example.com' FROM generate_series(1, 10000) n;
INSERT INTO products SELECT n, 'Product ' || n, 1 + n % 90, 1000000 FROM generate_series(1, 500) n;
INSERT INTO orders (customer) SELECT 1 + n % 10000 FROM generate_series(1, 30000) n;
INSERT INTO order_lines SELECT id, 1 + (id + n * 7) % 500, n FROM orders, generate_series(1, 2) n;
INSERT INTO page_views (path) SELECT '/products/' || n % 500 || '?ref=' || md5(n::text) FROM generate_series(1, 800000) n;
CREATE INDEX ON orders (customer);
CREATE INDEX ON page_views (seen);

CREATE FUNCTION buy() RETURNS void LANGUAGE sql AS $$
    WITH placed AS (INSERT INTO orders (customer) VALUES (1 + floor(random() * 10000)) RETURNING id),
    sold AS (UPDATE products SET stock = stock - 1 WHERE id = (SELECT 1 + floor(random() * 500)::int) RETURNING id)
    INSERT INTO order_lines SELECT placed.id, sold.id, 1 FROM placed, sold;
    INSERT INTO page_views (path) VALUES ('/checkout');
    UPDATE orders SET status = 'shipped' WHERE id = (SELECT 1 + floor(random() * 30000)::int);
    DELETE FROM page_views WHERE id = (SELECT 1 + floor(random() * 800000)::int);
$$;
