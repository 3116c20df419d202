# Orders in PostgreSQL, behind examples/rails/fence.rb.
require "logger"
require "rails"
require "active_record/railtie"
require "action_controller/railtie"
require "active_job/railtie"
require "delayed_job_active_record"
require ENV.fetch("FENCE")

ENV["DATABASE_URL"] += "?pool=32"

class Shop < Rails::Application
  config.load_defaults 6.1
  config.root = Dir.pwd
  config.eager_load = false
  config.cache_classes = true
  config.secret_key_base = "for the tests"
  config.logger = Logger.new($stderr)
  config.log_level = :warn
  config.middleware.insert_after ActionDispatch::Executor, Fence, ENV.fetch("SETTLE_TOKEN"), %r{\A/orders\z}
end
Shop.initialize!
Shop.routes.draw { post "/orders", to: "orders#create" }

class Order < ActiveRecord::Base; end
class Customer < ActiveRecord::Base; end

# A queue in another system, as Sidekiq's is.
class FileAdapter
  def enqueue(job) = File.write("job-#{job.arguments.first}", "")
  def enqueue_at(job, _) = enqueue(job)
end

class ReceiptJob < ActiveJob::Base
  self.queue_adapter = FileAdapter.new
end

class TableJob < ActiveJob::Base
  self.queue_adapter = :delayed_job
end

class OrdersController < ActionController::Base
  skip_forgery_protection
  delegate :transaction, :connection, to: :Order

  def create = send("#{params.fetch(:how, "plain")}_order")

  private

  def stall_at(point)
    return unless params[:stall] == point

    File.write("at-#{params[:item]}", "")
    sleep 0.1 while File.exist?("stall")
  end

  def place(suffix = "") = Order.create!(item: params[:item] + suffix).id.tap { stall_at("inside") }
  def add_ann = Customer.create!(name: "ann")
  def quoted_item = connection.quote(params[:item])

  def placed(id)
    cookies[:a], cookies[:b] = "1", "2"
    render json: { id: id, item: params[:item] }, status: 201, location: "/orders/#{id}"
  end

  def lose_an_order
    transaction(requires_new: true) { place("-lost") && add_ann }
  rescue ActiveRecord::RecordNotUnique
    stall_at("between")
  end

  def plain_order = placed(transaction { place })
  def bare_order = placed(Order.insert!({ item: params[:item] }).rows[0][0])
  def nested_order = placed(transaction { lose_an_order.then { place } })
  def strict_order = placed(transaction(isolation: :serializable) { place })
  def function_order = placed(connection.select_value("SELECT place($1)", "Place", [params[:item]]))
  def refused_order = Customer.find("ann") && render(json: {}, status: 403)
  def bug_order = transaction { place && raise("a bug in the action") }
  def late_bug_order = place && raise("a bug in the action")
  def elsewhere_order = placed(Thread.new { Order.connection_pool.with_connection { Order.create!(item: params[:item]).id } }.value)
  def uncommittable_order = transaction { connection.execute("INSERT INTO coupons VALUES ('used')") && placed(place) }
  def script_order = connection.execute("BEGIN; SELECT place(#{quoted_item}); COMMIT") && placed(0)

  def hushed_order
    script_order
  rescue StandardError
    placed(0)
  end

  def rollback_order
    lose_an_order
    placed(place)
  end

  def early_order
    place("-first")
    stall_at("between")
    placed(place)
  end

  def stubborn_order
    plain_order
  rescue StandardError
    bare_order
  end

  def conflict_order
    add_ann
  rescue ActiveRecord::RecordNotUnique
    render json: {}, status: 409
  end

  def dry_order
    transaction { place && raise(ActiveRecord::Rollback) }
    render json: {}
  end

  def forbidden_order
    place
    render json: {}, status: 403
  end

  def reconnect_order
    begin
      transaction { place("-lost") && stall_at("between").then { place("-lost") } }
    rescue StandardError
      connection.verify!
    end
    bare_order
  end

  def job_order(kind = ReceiptJob)
    id = place
    kind.perform_later(params[:item])
    stall_at("between")
    params[:item] == "fails" ? head(500) : placed(id)
  end

  def table_job_order = job_order(TableJob)

  def driver_order
    connection.raw_connection.then { |driver| driver.send_query("SELECT place(#{quoted_item}); COMMIT").then { driver.get_last_result } }
    placed(0)
  end

  def by_hand_order
    connection.execute("BEGIN")
    connection.execute("SELECT place(#{quoted_item} || '-lost')")
    connection.execute("ROLLBACK")
    connection.execute("BEGIN")
    id = connection.select_value("SELECT place(#{quoted_item})")
    connection.execute("/* done; */ commit;")
    placed(id)
  end
end

run Shop
